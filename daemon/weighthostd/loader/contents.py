"""What a file format's module finds in a source: where its bytes are, and what they mean."""

import math

from weighthost._protocol.manifest import Constant, Route, Target
from weighthost._protocol.record import record
from weighthost._protocol.reports import RunnerInfo, Unshared
from weighthost._segments.layout import Item
from weighthost._segments.spans import Bytes, Span
from weighthostd.loader import dtypes


@record
class Storage:
    """Bytes to be shared. `on_host` keeps them in host memory even for a model on a GPU."""

    span: Bytes
    on_host: bool = False

    @property
    def size(self) -> int:
        return self.span.size


@record
class View(Item[Storage]):
    storage: Storage

    @property
    def size(self) -> int:
        return math.prod(self.shape) * dtypes.width(self.dtype)


@record
class Image:
    """A file to be assembled: each piece goes at its offset, in order, and the rest is a hole."""

    size: int
    pieces: tuple[tuple[int, Span | bytes], ...]


@record
class Code:
    """One compiled model. `private_bytes` are weights that stay inside its library.

    Two models that compute the same from their constants have the same `digest`.
    """

    model_name: str
    route: Route
    library_name: str
    library: Image
    files: tuple[tuple[str, Span], ...]
    constants: tuple[Constant, ...] = ()
    folded: tuple[str, ...] = ()
    private_bytes: int = 0
    digest: bytes = b""


@record
class Contents:
    """`target` is None for weights without code. With an `obstacle`, it can only be inspected.

    `files` are the configuration's. `small_files` are the rest, such as a tokenizer's. `key` is
    that of the innermost dict which holds all the tensors, unless that is the whole file.
    """

    format: str
    views: tuple[View, ...]
    target: Target | None = None
    codes: tuple[Code, ...] = ()
    unshared: tuple[Unshared, ...] = ()
    notes: tuple[str, ...] = ()
    files: tuple[tuple[str, Span], ...] = ()
    small_files: tuple[tuple[str, Span], ...] = ()
    obstacle: str | None = None
    key: str | None = None

    @property
    def runners(self) -> tuple[RunnerInfo, ...]:
        return tuple(RunnerInfo(code.model_name, code.route) for code in self.codes)

    @property
    def written(self) -> set[Storage]:
        """The storages that each client copies."""
        constants = (constant for code in self.codes for constant in code.constants)
        return {self.views[each.tensor].storage for each in constants if each.private}

    @property
    def weight_bytes(self) -> int:
        return sum(storage.size for storage in {view.storage for view in self.views})

    @property
    def code_bytes(self) -> int:
        pieces = (piece for code in self.codes for _, piece in code.library.pieces)
        return sum(piece.size for piece in pieces if isinstance(piece, Span))

    @property
    def shared_bytes(self) -> int:
        return self.weight_bytes - sum(storage.size for storage in self.written)

    @property
    def private_bytes(self) -> int:
        return sum(code.private_bytes for code in self.codes)
