"""The table of constants, from the generated source of a package's wrapper."""

import re
from collections import defaultdict
from dataclasses import dataclass

from weighthostd.loader import dtypes

_CONSTRUCTOR = re.compile(
    r"AOTInductorModelBase\(\s*\d+,\s*\d+,\s*(\d+),\s*device_str,\s*std::move\(cubin_dir\),"
    r"\s*(true|false)\s*\)"
)
_FIELD = re.compile(r"^[ \t]*constants_info_\[(\d+)\]\.(\w+) = (.*);$", re.MULTILINE)


class UnrecognisedError(Exception):
    """The package may well run, but it is not laid out in a way that is understood here."""


@dataclass(frozen=True)
class Entry:
    key: str
    name: str
    dtype: str
    device: str
    layout: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_offset: int
    size: int
    folded: bool

    def reach(self) -> int:
        """How many bytes of its storage a strided tensor needs."""
        try:
            return dtypes.reach(self.dtype, self.shape, self.strides, self.storage_offset)
        except ValueError as error:
            raise UnrecognisedError(f"its constant {self.name}: {error}") from None


@dataclass(frozen=True)
class Table:
    entries: tuple[Entry, ...]
    has_weights: bool


def read_table(source: str) -> Table:
    if not source:
        raise UnrecognisedError("it lacks its wrapper's source, which lists the constants")
    constructor = _CONSTRUCTOR.search(source)
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for index, field, value in _FIELD.findall(source):
        rows[index][field] = value
    try:
        if constructor is None or int(constructor[1]) != len(rows):
            raise ValueError
        entries = tuple(_entry(rows[str(index)]) for index in range(len(rows)))
    except (LookupError, ValueError):
        raise UnrecognisedError("its table of constants is in an unknown format") from None
    return Table(entries, constructor[2] == "true")


def _entry(row: dict[str, str]) -> Entry:
    (storage_offset,), (size,) = _numbers(row["offset"]), _numbers(row["data_size"])
    return Entry(
        key=_found('^"(.*)"$', row["name"]),
        name=_found('^"(.*)"$', row["original_fqn"]),
        dtype=_found(r"cached_torch_dtype_(\w+)", row["dtype"]),
        device=_found(r"cached_torch_device_type_(\w+)", row["device_type"]),
        layout=_found(r"cached_torch_layout_(\w+)", row["layout"]),
        shape=_numbers(row["shape"]),
        strides=_numbers(row["stride"]),
        storage_offset=storage_offset,
        size=size,
        folded={"true": True, "false": False}[row["from_folded"]],
    )


def _found(pattern: str, value: str) -> str:
    return str(re.findall(pattern, value, re.ASCII)[0])


def _numbers(value: str) -> tuple[int, ...]:
    numbers = tuple(int(part.strip(" L")) for part in value.strip("{}").split(",") if part.strip())
    if not all(0 <= number < 1 << 63 for number in numbers):
        raise ValueError
    return numbers
