"""Reading a pickle as data. Nothing that the pickle names is imported or called."""

import io
import pickle
import pickletools
from collections.abc import Callable, Iterable
from typing import Any, Self

from weighthost._common import render
from weighthost._protocol import MAX_HEADER_BYTES
from weighthost._segments.spans import Span
from weighthost.errors import SourceError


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
