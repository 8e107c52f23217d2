"""Weights from outside a package's library: a checkpoint, or pickles in the archive."""

import dataclasses
import json
import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence

from weighthost._common import render
from weighthost._protocol import updates
from weighthost._protocol.keys import find_key
from weighthost._protocol.manifest import Manifest
from weighthost._protocol.names import CPU, FLOAT_DTYPES, bare_keys, is_compilers
from weighthost._segments.memfd import Memfd
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Span, read
from weighthost.errors import MismatchError, SourceError
from weighthostd.loader import dtypes
from weighthostd.loader.contents import Contents, Storage, View
from weighthostd.loader.formats import libraries
from weighthostd.loader.formats.checkpoints.pickled import Pickle, checked_view
from weighthostd.loader.formats.pt2.table import Entry
from weighthostd.loader.formats.rewritten import converted, rearranged
from weighthostd.loader.formats.zips import Archive

# Kernels are compiled to rely on this, for a constant that was so aligned at compile time.
_KERNEL_ALIGNMENT = 16

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")

# By dtype, as `struct` spells it. A bfloat16 is the upper half of a float32.
_PACKED = {"bfloat16": "f", "float16": "e", "float32": "f", "float64": "d", "bool": "?"}
_PACKED |= {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_PACKED |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}


class ExternalWeights:
    """Tensors by name, to be fitted to packages' tables. `dtype` is what `--dtype` said.

    `config` is the config.json that came with the tensors.
    """

    def __init__(
        self, views: Iterable[View], dtype: str | None = None, config: bytes | None = None
    ) -> None:
        self._views = {view.name: view for view in views}
        self._dtype, self._config = dtype, config
        self._used: set[str] = set()

    def fit(self, entries: Sequence[Entry]) -> list[View]:
        """A view for each entry, laid out as the compiled code reads it."""
        bare = bare_keys(entry.name for entry in entries)
        wanted = {entry.name: entry.dtype for entry in entries}
        self._views, why = _completed(self._views, wanted, self._config)
        fitted, missing, mismatched = [], [], []
        for entry in entries:
            if (key := find_key(entry.name, bare[entry.name], self._views)) is None:
                missing.append(entry.name)
                continue
            self._used.add(key)
            view = self._views[key]
            # The package knows which tensors it keeps in float32.
            if self._dtype and entry.dtype in (self._dtype, "float32"):
                view = converted(view, entry.dtype)
            if (view.dtype, view.shape) == (entry.dtype, entry.shape):
                fitted.append(_laid_out(view, entry.name, entry.strides, entry.device == CPU))
            else:
                mismatched.append(
                    f"{entry.name} is {view.dtype} {list(view.shape)} instead of {entry.dtype} "
                    f"{list(entry.shape)}"
                )
        faults = []
        if missing:
            faults.append(
                f"they lack {', '.join(missing)} (a state_dict leaves out non-persistent buffers "
                f"and tensor attributes; add them under these names{why})"
            )
        if mismatched:
            remedy = "--dtype converts floating-point weights"
            remedy = "the package needs its own shapes and dtypes" if self._dtype else remedy
            faults.append(f"{', '.join(mismatched)} ({remedy})")
        if faults:
            raise MismatchError(f"the weights do not fit it: {'; and '.join(faults)}")
        return fitted

    def notes(self, sources: Sequence[str]) -> tuple[str, ...]:
        """What became of the tensors that no table lists. `sources` is the packages' code."""
        placed = {_identity(self._views[name]) for name in self._used}
        left = [view for view in self._views.values() if _identity(view) not in placed]
        small = [converted(view, self._dtype) for view in left if _may_be_inlined(view)]
        notes = _check_inlined(small, sources) if small else []
        if unused := [view.name for view in left if not _may_be_inlined(view)]:
            notes.append(f"the package does not use {render.some(unused)}")
        return tuple(map(render.plain, notes))


def _may_be_inlined(view: View) -> bool:
    """Inductor writes a scalar or a short vector into the code, where nothing can replace it."""
    # Only training reads a batch norm's count.
    counter = view.name.rpartition(".")[2] == "num_batches_tracked"
    small = len(view.shape) <= 1 and 0 < math.prod(view.shape) <= 8
    return small and not counter and view.dtype in _PACKED


def _values(view: View) -> list[float]:
    """Read without torch, whose import takes longer than most loads."""
    width, values = dtypes.width(view.dtype), []
    for index in range(math.prod(view.shape)):
        at = view.storage_offset + index * sum(view.strides)
        data = read(view.storage.span.part(at * width, width))
        if view.dtype == "bfloat16":
            data = bytearray(2) + data
        values.append(float(struct.unpack(f"<{_PACKED[view.dtype]}", data)[0]))
    return values


def _check_inlined(views: Sequence[View], sources: Sequence[str]) -> list[str]:
    """Look for their values in the code, and return notes. A kernel spells each once, in order."""
    numbers = [float(each) for text in sources for each in _NUMBER.findall(text)]
    present, in_order = set(numbers), _spelt(filter(_is_telling, numbers))
    other, unknown = [], []
    for view in views:
        values = _values(view)
        telling = dict.fromkeys(filter(_is_telling, values))
        absent = any(math.isfinite(value) and value not in present for value in values)
        if absent or (telling and _spelt(telling) not in in_order):
            other.append(view.name)
        elif not all(map(_is_telling, values)):
            unknown.append(view.name)
    if other or unknown:
        why = "has other values or none" if other else "may have others: these are too round"
        raise MismatchError(
            f"{', '.join(other or unknown)} cannot come from --weights: tensors this small are "
            f"inlined into a package's code, and this one's {why}. Compile it with "
            "always_keep_tensor_constants=True, or take them out of the weights to run with the "
            "values that it was compiled with"
        )
    return [
        f"the package has inlined {', '.join(view.name for view in views)}, and runs with the "
        "values that it was compiled with; compile it with always_keep_tensor_constants=True to "
        "take them from --weights"
    ]


def _is_telling(value: float) -> bool:
    """Numbers like 0, 64 and 0.5 stand in any code, so finding them says nothing."""
    return math.isfinite(value) and not (16 * value).is_integer()


def _spelt(values: Iterable[float]) -> str:
    return f" {' '.join(map(repr, values))} "


def _completed(
    given: dict[str, View], wanted: Mapping[str, str], config: bytes | None
) -> tuple[dict[str, View], str]:
    """The tensors as transformers would load them, if they lack some as they are.

    `wanted` has the package's dtypes by name. The text is for a message, if transformers failed.
    """
    bare = bare_keys(wanted)
    lacking = [n for n in wanted if not (find_key(n, bare[n], given) or is_compilers(n))]
    settings = json.loads(config) if config and lacking else None
    if libraries.owner(settings) != "transformers":
        return given, ""
    dtype_of = {bare[name]: dtype for name, dtype in wanted.items()}
    try:
        saved, computed = libraries.as_loaded(settings or {}, [*given.values()], dtype_of)
    except libraries.NoAnswerError as error:
        return given, f", since transformers could not: {error}"
    found = {view.name: view for view in saved}
    for view in computed:
        # A buffer in the file wins. A computed one is as after module.to(dtype), if need be.
        target = dtype_of[view.name] if dtype_of[view.name] in FLOAT_DTYPES else None
        found[view.name] = given.get(view.name) or converted(view, target)
    return found, ""


def _identity(view: View) -> object:
    """The same for both names of a tied pair."""
    return view.storage, view.shape, view.strides, view.storage_offset


def _laid_out(view: View, name: str, strides: tuple[int, ...], on_host: bool) -> View:
    span, start = view.storage.span, view.storage_offset * dtypes.width(view.dtype)
    steps = zip(view.shape, view.strides, strides, strict=True)
    if 0 in view.shape:
        view = dataclasses.replace(view, storage_offset=0)
    elif any(length > 1 and ours != theirs for length, ours, theirs in steps):
        view = rearranged(view, strides)
    elif start % _KERNEL_ALIGNMENT:
        size = dtypes.reach(view.dtype, view.shape, view.strides, 0)
        view = dataclasses.replace(view, storage=Storage(span.part(start, size)), storage_offset=0)
    storage = Storage(view.storage.span, on_host)
    return dataclasses.replace(view, name=name, storage=storage, strides=strides)


def for_hosted_package(
    name: str, weights: Contents, package: Manifest, reusable: ReusableParts, host: Memfd
) -> Contents:
    """A view for each of the package's tensors, laid out as its code reads them."""
    wanted = {tensor.name: tensor.dtype for tensor in package.tensors}
    files = {file.name: file.contents for file in reusable.configuration}
    config = (files | {name: span.read() for name, span in weights.files}).get("config.json")
    given, _ = _completed({view.name: view for view in weights.views}, wanted, config)
    offered = {key: updates.Offered(v.dtype, v.shape, _identity(v)) for key, v in given.items()}
    views = []
    for entry, key in zip(package.tensors, updates.match(name, package, offered), strict=True):
        segment = package.segments[entry.segment]
        on_host = segment.kind == "memfd"
        if key is not None:
            views.append(_laid_out(given[key], entry.name, entry.strides, on_host))
            continue
        # Copied out, since the tensor's segment may be released before the new one is filled.
        whole = reusable.mapped(segment.descriptor)
        kept = host.sealed(bytes(read(whole.part(entry.offset, entry.nbytes))))
        storage = Storage(Span(kept.fd, 0, kept.size), on_host)
        views.append(
            View(entry.name, storage, entry.dtype, entry.shape, entry.strides, entry.storage_offset)
        )
    return dataclasses.replace(weights, views=tuple(views))


def from_pickles(archive: Archive, configuration: str) -> ExternalWeights:
    """The weights of a package made with package_constants_on_disk_format="pickle_weights"."""
    views = []
    try:
        for name, (file, shape, strides, offset) in archive.json(configuration).items():
            pickled = Pickle.in_archive(Archive(archive.span(f"data/weights/{file}")))
            whole = pickled.view(name, pickled.value)
            views.append(checked_view(name, whole.storage, whole.dtype, shape, strides, offset))
    except (ValueError, TypeError, AttributeError) as error:
        raise SourceError(f"its pickled weights are damaged ({error}); copy it again") from None
    return ExternalWeights(views)
