"""From a package's files to what is shared, and by which route each runner gets at it."""

import dataclasses
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from weighthost._protocol.manifest import Constant, Route
from weighthost._protocol.names import CPU
from weighthost._protocol.reports import Unshared
from weighthost._segments.spans import Span
from weighthost.errors import SourceError, UsageError
from weighthostd.loader.contents import Code, Contents, Image, Storage, View
from weighthostd.loader.formats.duplicates import Duplicates
from weighthostd.loader.formats.pt2.archive import MAX_TEXT_BYTES, Members
from weighthostd.loader.formats.pt2.external_weights import ExternalWeights, from_pickles
from weighthostd.loader.formats.pt2.library import Library
from weighthostd.loader.formats.pt2.table import Entry, Table, UnrecognisedError, read_table
from weighthostd.loader.formats.pt2.writes import find_writes
from weighthostd.loader.formats.zips import Archive

# A storage is padded to this in the library, unless every constant is on a GPU.
_PADDING = 64

# The commands that built a source stand at its end, and it names other files by where they were.
_COMPILE_NOISE = re.compile(
    r"\n// Compile cmd\n[\s\S]*|\A// Triton kernels are embedded [^\n]*"
    r'|(?<=")/[^"\n]*/(?=[^"/\n]+\.cubin")'
)

_NO_WEIGHTS = "it holds no weights; give it a checkpoint with --weights"
_FOLDED = "each client computes them from other constants (runtime constant folding)"


def read(archive: Archive, models: Sequence[Members], external: ExternalWeights | None) -> Contents:
    if len({members.target.device for members in models}) > 1:
        raise SourceError("its models are compiled for different devices; package them apart")
    reader = _Reader(archive, external)
    codes = tuple(reader.code(members) for members in models)
    return Contents(
        "AOTInductor package",
        tuple(reader.views),
        models[0].target,
        codes,
        reader.unshared(),
        tuple(external.notes(_sources(models))) if external else (),
        obstacle=reader.obstacle,
    )


def _sources(models: Sequence[Members]) -> Iterator[str]:
    for members in models:
        yield members.source or ""
        if members.kernels and members.kernels.size <= MAX_TEXT_BYTES:
            yield members.kernels.read().decode(errors="replace")


class _Reader:
    def __init__(self, archive: Archive, external: ExternalWeights | None) -> None:
        self.obstacle: str | None = None
        self._archive = archive
        self._external = external
        self.views: list[View] = []
        self._duplicates = Duplicates()
        # By reason and certainty: each tensor's name and size.
        self._unshared: dict[tuple[str, bool], dict[str, int]] = defaultdict(dict)
        self._whole: list[Unshared] = []

    def unshared(self) -> tuple[Unshared, ...]:
        parts = (
            Unshared(reason, sum(sizes.values()), tuple(sizes), certain)
            for (reason, certain), sizes in self._unshared.items()
        )
        return (*self._whole, *parts)

    def code(self, members: Members) -> Code:
        def code(route: Route, image: Image, **rest: Any) -> Code:
            name = members.model_name
            return Code(name, route, members.library_name, image, members.files, **rest)

        library = Library(members.library)
        weights, table = library.weights(), None
        try:
            if members.source is None:
                raise UnrecognisedError("it lacks its wrapper's source, which lists the constants")
            table = read_table(members.source)
            views = iter(self._views(members, table, weights))
        except UnrecognisedError as reason:
            outside = self._external or members.blob or members.pickles
            if outside or (table and not table.has_weights):
                raise SourceError(f"it cannot be given its weights: {reason}") from None
            size = (weights or members.library).size
            self._whole.append(Unshared(f"each client loads the whole model: {reason}", size, ()))
            return code("private", library.image(), private_bytes=size)

        findings = find_writes(members.source, members.operators, len(table.entries))
        constants = []
        for index, entry in enumerate(table.entries):
            if entry.folded:
                self._unshared[_FOLDED, True][entry.name] = entry.reach()
                continue
            uses = tuple(sorted(findings.uses.get(index, ()), key=repr))
            if why := findings.private.get(index):
                self._unshared[why, True][entry.name] = entry.size
            elif uses:
                operators = " or ".join(sorted({use.operator for use in uses}))
                why_not = f"private only where the schema of {operators} says that it writes them"
                self._unshared[why_not, False][entry.name] = entry.size
            constants.append(Constant(entry.key, len(self.views), bool(why), uses))
            self.views.append(next(views))
        route, image = _route(library, weights if table.has_weights and constants else None)
        folded = tuple(entry.key for entry in table.entries if entry.folded)
        return code(route, image, constants=(*constants,), folded=folded, digest=_digest(members))

    def _views(self, members: Members, table: Table, weights: Span | None) -> list[View]:
        """One for each constant that is not folded."""
        stored = _stored(table, members.target.device)
        if table.has_weights and self._external:
            raise UsageError(
                "the package has its own weights; leave --weights out, or compile it with "
                "aot_inductor.package_constants_in_so=False"
            )
        if self._external:
            return self._external.fit(stored)
        if members.pickles and not table.has_weights:
            return from_pickles(self._archive, members.pickles).fit(stored)
        if stored and not (table.has_weights or members.blob):
            self.obstacle = _NO_WEIGHTS
            spans = [Span(-1, index, entry.size) for index, entry in enumerate(stored)]
            return list(map(_view, stored, spans))
        views = []
        spans = _locate(stored, weights if table.has_weights else members.blob)
        for entry, view in zip(stored, map(_view, stored, spans), strict=True):
            # A package repeats a storage for each view of it, and for each model that uses it.
            partial = entry.storage_offset > 0 or entry.reach() + _PADDING <= entry.size
            storage = self._duplicates.first_like(view.storage, members.model_name, partial=partial)
            views.append(dataclasses.replace(view, storage=storage))
        return views


def _digest(members: Members) -> bytes:
    """Of its sources and kernels. Its library differs with the weights, even without them."""
    texts = (_COMPILE_NOISE.sub("", text).encode() for text in _sources([members]))
    files = (span.read() for _, span in members.files)
    if members.kernels and members.kernels.size > MAX_TEXT_BYTES:
        return b""
    return hashlib.sha256(b"".join(hashlib.sha256(d).digest() for d in (*texts, *files))).digest()


def _view(entry: Entry, span: Span) -> View:
    storage = Storage(span, entry.device == CPU)
    return View(entry.name, storage, entry.dtype, entry.shape, entry.strides, entry.storage_offset)


def _stored(table: Table, device: str) -> list[Entry]:
    for entry in table.entries:
        reach = entry.reach()
        if entry.folded:
            continue
        if entry.layout != "strided":
            raise UnrecognisedError(
                f"{entry.name} is packed in the opaque layout {entry.layout}; compile it without "
                "freezing to share it"
            )
        if entry.device not in (CPU, device) or reach > entry.size:
            raise UnrecognisedError(f"its table's entry for {entry.name} does not add up")
    return [entry for entry in table.entries if not entry.folded]


def _locate(stored: Sequence[Entry], weights: Span | None) -> list[Span]:
    """The constants lie one after another."""
    spans, offset = [], 0
    for entry in stored:
        if weights is None or offset + entry.size > weights.size:
            raise UnrecognisedError("its weights are not where its table says")
        spans.append(weights.part(offset, entry.size))
        offset += entry.size
    # Even an empty blob takes a few bytes.
    if weights is not None and weights.size - offset >= (1 if offset else _PADDING):
        raise UnrecognisedError("its library holds more weights than its table lists")
    return spans


def _route(library: Library, weights: Span | None) -> tuple[Route, Image]:
    if weights is None:
        return "weightless", library.image()
    # Before the constructor route, which has no run_single_threaded and prints a warning.
    if patch := library.patch():
        return "patched", library.image(without=weights, edit=patch)
    if library.takes_constants:
        return "constructor", library.image(without=weights)
    return "swapped", library.image()
