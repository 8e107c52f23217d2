"""Files from `torch.save`, in the zip format and in the one before it.

The pickle is read as data: nothing that it names is imported or called. That relies on the
arguments of torch's `_rebuild_*` functions, which cannot change while torch reads its older files.
"""

import functools
import io
import math
import pickle
import pickletools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

from weighthost._common import render
from weighthost._protocol import MAX_HEADER_BYTES
from weighthost._segments.spans import Span
from weighthost.errors import SourceError
from weighthostd.loader import dtypes
from weighthostd.loader.contents import Contents, Storage, View
from weighthostd.loader.formats.checkpoints import nests
from weighthostd.loader.formats.checkpoints.nests import Leaf, Path
from weighthostd.loader.formats.zips import Archive

# By the name of a storage's class, without "Storage". A quantised tensor is refused later.
STORAGES = {
    "Untyped": "uint8", "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16",
    "Int": "int32", "Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32",
    "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip

# Of containers within each other. Trainers use about six.
MAX_DEPTH = 32

_LEGACY_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)[2:-1]
_LEGACY_PICKLES = 5  # The magic number, a version, the platform, the object, the storages' keys.
_COUNT_BYTES = 8

_REBUILD = "torch._utils._rebuild_"
_PLAIN = {f"{_REBUILD}tensor{version}" for version in ("", "_v2", "_v3")}
_PARAMETERS = (f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state")
_PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_WITH_CLASS = "torch._tensor._rebuild_from_type"
_TENSORS = _REBUILD, _WITH_CLASS, _PLAIN_CLASSES[1]
# For what is refused, whose size is not known: large enough not to be passed over in silence.
_UNKNOWN_COUNT = 1 << 48

_SAVE_WEIGHTS_ONLY = "save the weights alone, with torch.save(model.state_dict(), path)"


class Inert:
    """What a pickle would have made. Each global that it names becomes a subclass with that `name`.

    An instance records the call's `arguments`, its `state`, and the `entries` or `elements` that
    the pickle put into it as into a dict or a list.
    """

    name = ""
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, /, *arguments: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.entries, self.elements = arguments, None, {}, []
        return self

    def __call__(self, /, *arguments: Any) -> Self:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


def name_of(value: object) -> str:
    """The global's name, if `value` stands for a global itself."""
    return value.name if isinstance(value, type) and issubclass(value, Inert) else ""


def first_pickle(file: Span) -> bytes:
    """The pickle at the start of `file`, checked so that no length or index in it is a lie."""
    with file.part(0, min(file.size, MAX_HEADER_BYTES)).open() as stream:
        try:
            for opcode, argument, position in pickletools.genops(stream):
                # The unpickler would allocate a table up to the index, or a frame's whole length.
                most = file.size if opcode.name == "FRAME" else (position or 0) + 256
                if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > most:
                    raise ValueError(f"{opcode.name} is out of range")
        except (ValueError, OverflowError, MemoryError) as error:
            raise SourceError(
                f"its pickle is cut off, damaged, or over the limit of "
                f"{render.size(MAX_HEADER_BYTES)} ({error!s:.100}); copy it again"
            ) from None
        return file.part(0, stream.tell()).read()


def unpickle(data: bytes, persistent: Callable[[Any], Any] = lambda saved: None) -> Any:
    """`data` comes from `first_pickle`. `persistent` gives the object for a persistent id."""
    named: dict[str, type[Inert]] = {}

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, attribute: str) -> type[Inert]:
            if (name := f"{module}.{attribute}") not in named:
                named[name] = type("Inert", (Inert,), {"name": name})
            return named[name]

        def persistent_load(self, saved: Any) -> Any:
            return persistent(saved)

    try:
        # Python 2 kept numpy's bytes in strings, which are not valid UTF-8.
        return Reader(io.BytesIO(data), encoding="utf-8", errors="replace").load()
    except SourceError:
        raise
    except Exception as error:
        raise SourceError(f"its pickle is damaged ({error!s:.200}); copy it again") from None


def is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]


class _Stored(NamedTuple):
    key: str
    dtype: str
    elements: int

    @property
    def size(self) -> int:
        return self.elements * dtypes.width(self.dtype)


class Pickle:
    """What a file holds, as `value`, in which each object is an `Inert`."""

    def __init__(self, data: bytes, locate: Callable[[str], Span]) -> None:
        """`locate` gives the bytes of the storage with a key."""
        self._stored: dict[str, _Stored] = {}
        self._locate = locate
        self.value, self.length = unpickle(data, self._storage), len(data)

    @classmethod
    def in_archive(cls, archive: Archive) -> Self:
        if "constants.pkl" in archive:
            raise SourceError(f"it is a TorchScript program; {_SAVE_WEIGHTS_ONLY}")
        if "byteorder" in archive and archive.span("byteorder").size != len(sys.byteorder):
            raise SourceError("it was saved in the other byte order; load and save it with torch")
        return cls(first_pickle(archive.span("data.pkl")), lambda key: archive.span(f"data/{key}"))

    @classmethod
    def in_legacy_file(cls, file: Span) -> Self:
        pickles = []
        for _ in range(_LEGACY_PICKLES):
            data = first_pickle(file)
            pickles.append(data)
            file = file.part(len(data), file.size - len(data))
        spans: dict[str, Span] = {}
        self = cls(pickles[-2], spans.__getitem__)
        keys = unpickle(pickles[-1])
        are_names = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
        if not are_names or sorted(map(str, keys)) != sorted(self._stored):
            raise SourceError("its list of storages is damaged; copy it again")
        offset = 0
        for key in map(str, keys):
            stored = self._stored[key]
            if int.from_bytes(file.part(offset, _COUNT_BYTES).read(), "little") != stored.elements:
                raise SourceError("a storage is not where it should be; copy it again")
            spans[key] = file.part(offset + _COUNT_BYTES, stored.size)
            offset += _COUNT_BYTES + stored.size
        return self

    def _storage(self, saved: Any) -> Any:
        if saved[0] == "module":  # The older format keeps the source of a module's class.
            return saved[1]
        _, kind, key, _, count, *part_of_another = saved
        if any(part_of_another):
            raise SourceError("it is from before torch 0.4; load and save it with torch")
        if not (isinstance(key, str | int) and type(count) is int):
            raise ValueError("a storage has no key or no size")
        dtype = STORAGES[name_of(kind).rpartition(".")[2].removesuffix("Storage")]
        stored = _Stored(str(key), dtype, count)
        self._stored.setdefault(stored.key, stored)
        return stored

    def view(self, name: str, saved: Any) -> View:
        """`saved` is a tensor in `value`."""
        try:
            kind, arguments = _unwrapped(saved)
            if kind not in _PLAIN:
                raise SourceError(_why_not(name, kind))
            stored, offset, shape, strides, *rest = arguments
            span = self._locate(stored.key).part(0, self._stored[stored.key].size)
            dtype = stored.dtype
            if kind.endswith("_v3"):
                dtype = name_of(rest.pop(2)).removeprefix("torch.")
            if rest[2:] and rest[2] and any(rest[2].values()):
                raise SourceError(_why_not(name, "conjugated"))
            return checked_view(name, Storage(span), dtype, shape, strides, offset)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise SourceError(f"{name} cannot be loaded: {error!s:.200}") from None


def checked_view(
    name: str, storage: Storage, dtype: str, shape: Any, strides: Any, offset: int
) -> View:
    """Of numbers from a file. Raises ValueError if they are impossible."""
    if dtypes.reach(dtype, shape, strides, offset) > storage.size:
        raise ValueError("it reaches outside its storage")
    return View(name, storage, dtype, tuple(shape), tuple(strides), offset)


def _unwrapped(saved: Inert) -> tuple[str, tuple[Any, ...]]:
    """The function or class that makes a tensor, beneath any Parameter, and its arguments."""
    kind, arguments = saved.name, saved.arguments
    if kind in (*_PARAMETERS, _PLAIN_CLASSES[1]):
        kind, arguments = arguments[0].name, arguments[0].arguments
    if kind.startswith(_WITH_CLASS):
        is_plain = name_of(arguments[1]) in _PLAIN_CLASSES
        return name_of(arguments[0 if is_plain else 1]), arguments[2]
    return kind, arguments


def _why_not(name: str, kind: str) -> str:
    if kind == f"{_REBUILD}qtensor":
        return (
            "it has torch's quantised tensors, which each process has to pack for itself; host "
            "the weights as they were before quantising"
        )
    if kind.startswith(_REBUILD) or kind == "conjugated":
        return (
            f"{name} is not a plain tensor with bytes of its own (it is sparse, nested, conjugated "
            "or on the meta device); make it one and save it again"
        )
    return (
        f"{name} is a {kind:.100}, which only that class's code can rebuild; load the model in "
        "Python, and host it with weighthost.share"
    )


def _count(saved: Inert) -> int:
    try:
        kind, arguments = _unwrapped(saved)
        shape = arguments[2] if kind in _PLAIN else (_UNKNOWN_COUNT,)
        dtypes.reach("uint8", shape, shape, 0)
        return int(math.prod(shape))
    except (ValueError, TypeError, LookupError, AttributeError):
        return _UNKNOWN_COUNT


def _members(value: object) -> list[tuple[Any, Any]] | None:
    """The parameters, buffers and submodules, if `value` is a pickled module."""
    state = value.state if isinstance(value, Inert) else None
    if not (isinstance(state, dict) and {"_parameters", "_modules"} <= state.keys()):
        return None
    registries = (state.get(each) for each in ("_parameters", "_buffers", "_modules"))
    return [member for registry in registries for member in _children(registry)]


def _refuse_module(kind: str, name: str) -> View:
    raise SourceError(
        f"it holds a whole pickled module ({kind:.100}), which only that class's code can rebuild; "
        f"if you trust the file, load it in Python and {_SAVE_WEIGHTS_ONLY}"
    )


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) in (list, tuple):
        return enumerate(value)
    if not isinstance(value, Inert):
        return value.items() if isinstance(value, dict) else ()
    if value.name == "collections.OrderedDict" and value.arguments:  # As Python 2 saved it.
        pairs = value.arguments[0] if isinstance(value.arguments[0], list) else ()
        return [(p[0], p[1]) for p in pairs if isinstance(p, list | tuple) and len(p) == 2]
    return value.entries.items() or enumerate(value.elements)


def _leaves(pickled: Pickle) -> Iterator[Leaf]:
    # A pickle can name one container many times over, so the work is tied to its length.
    steps = 16 * pickled.length
    above: set[int] = set()

    def walk(value: Any, path: Path, module: tuple[str, Path] | None) -> Iterator[Leaf]:
        """`module` is the class and the path of the pickled module that `value` is in."""
        nonlocal steps
        steps -= 1
        if steps < 0 or len(path) > MAX_DEPTH:
            raise SourceError(f"its containers are nested too deeply; {_SAVE_WEIGHTS_ONLY}")
        if isinstance(value, Inert) and value.name.startswith(_TENSORS):
            if module:
                kind, at = module
                yield Leaf(path, _count(value), functools.partial(_refuse_module, kind), at)
            else:
                yield Leaf(path, _count(value), functools.partial(pickled.view, saved=value))
            return
        if (members := _members(value)) is not None:
            module = module or (value.name, path)
        children = list(_children(value)) if members is None else members
        steps -= len(children)
        last = path[-1] if path else None
        # A layer's extra state is one value, whatever is in it.
        if isinstance(last, str) and (not children or last.endswith("_extra_state")):
            yield Leaf(path)
        elif children and id(value) not in above:
            above.add(id(value))
            for key, child in children:
                if isinstance(key, str) or (type(key) is int and key.bit_length() < 64):
                    yield from walk(child, (*path, key), module)
            above.remove(id(value))

    return walk(pickled.value, (), None)


def checkpoint(pickled: Pickle, key: str | None) -> Contents:
    leaves = list(_leaves(pickled))
    if any(not leaf.path for leaf in leaves):
        raise SourceError(
            "it holds a lone tensor, not a state_dict; give the tensor a name, with "
            "torch.save({'weight': tensor}, path)"
        )
    if not any(leaf.view for leaf in leaves):
        raise SourceError("it holds no tensors; give the file that has the model's weights")
    return nests.pick("torch.save", leaves, key)
