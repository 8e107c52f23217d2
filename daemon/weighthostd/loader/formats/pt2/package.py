"""From a package's files to what is shared, and by which route each runner gets at it."""

import dataclasses
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol.manifest import Constant, Target
from weighthost._protocol.names import CPU
from weighthost._protocol.reports import Unshared
from weighthost._segments.spans import Span
from weighthost.errors import SourceError, UsageError
from weighthostd.loader.contents import Code, Contents, Storage, View
from weighthostd.loader.formats.duplicates import Duplicates
from weighthostd.loader.formats.pt2.external_weights import ExternalWeights, from_pickles
from weighthostd.loader.formats.pt2.library import Library
from weighthostd.loader.formats.pt2.table import Entry, Table, UnrecognisedError, read_table
from weighthostd.loader.formats.pt2.writes import find_writes
from weighthostd.loader.formats.zips import Archive

_MEMBER = re.compile(r"(?:[^/]*/)?data/aotinductor/([^/]+)/(?:.*/)?([^/]+)")

# Text is read whole. A wrapper's source takes about 2 KiB for each constant.
_MAX_TEXT_BYTES = 512 << 20

# A storage is padded to this in the library, unless every constant is on a GPU.
_PADDING = 64

# The commands that built a source stand at its end, and it names other files by where they were.
_COMPILE_NOISE = re.compile(
    r"\n// Compile cmd\n[\s\S]*|\A// Triton kernels are embedded [^\n]*"
    r'|(?<=")/[^"\n]*/(?=[^"/\n]+\.cubin")'
)

_FOLDED = "each client computes them from other constants (runtime constant folding)"


class _Model:
    """One compiled model's files. `members` are their paths in the archive, by their base names."""

    def __init__(self, name: str, archive: Archive, members: dict[str, str]) -> None:
        self.name = render.plain(name)
        files = {name: archive.span(member) for name, member in members.items()}
        libraries = [name for name in files if name.endswith(".wrapper.so")]
        libraries = libraries or [name for name in files if name.endswith(".so")]
        if len(libraries) != 1:
            raise SourceError(
                f"{self.name!r} has {len(libraries)} compiled libraries instead of one; compile it "
                "again, without aot_inductor.package_cpp_only"
            )
        self.library_name, self.library = libraries[0], files[libraries[0]]
        stem = self.library_name.removesuffix(".so")

        def text(name: str) -> str:
            if name in files and files[name].size > _MAX_TEXT_BYTES:
                raise SourceError(f"{name!r} is over the limit of {render.size(_MAX_TEXT_BYTES)}")
            return files[name].read().decode(errors="replace") if name in files else ""

        self.wrapper, self.operators = text(f"{stem}.cpp"), text(f"{stem}.json")
        kernels = [text(name) for name in files if name.endswith(".kernel.cpp")]
        self.sources = [self.wrapper, *kernels[:1]]
        self.files = tuple(
            (name, span)
            for name, span in files.items()
            if name == f"{stem}.json" or name.endswith((".cubin", ".fatbin", ".ptx"))
        )
        has_cubins = any(name.endswith(".cubin") for name in files)
        self.target = _target(text(f"{stem}_metadata.json"), has_cubins)
        # For weights that are not in the library: their blob, or the list of their pickles.
        self.blob = files.get(f"{stem}_weights.blob")
        self.pickles = members.get("weights_config.json")

    def digest(self) -> bytes:
        """Of its sources and kernels. Its library differs with the weights, even without them."""
        parts = [_COMPILE_NOISE.sub("", text).encode() for text in self.sources]
        parts += [span.read() for _, span in self.files]
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def _target(metadata: str, has_cubins: bool) -> Target:
    try:
        facts = {key: render.plain(value) for key, value in json.loads(metadata).items()}
        capability = facts.get("AOTI_COMPUTE_CAPABILITY", "")
        return Target(
            facts["AOTI_DEVICE_KEY"],
            facts.get("AOTI_MACHINE", ""),
            tuple(facts.get("AOTI_CPU_ISA", "").split()),
            divmod(int(capability), 10) if capability.isdecimal() else None,
            has_cubins,
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SourceError(
            "its metadata does not say which device it was compiled for; compile it again"
        ) from None


def read(archive: Archive, external: ExternalWeights | None) -> Contents | None:
    """None if the archive holds no compiled model."""
    members: dict[str, dict[str, str]] = defaultdict(dict)
    for member in archive:
        if match := _MEMBER.fullmatch(member):
            members[match[1]][match[2]] = member
    models = [_Model(name, archive, own) for name, own in members.items()]
    if len({model.target.device for model in models}) > 1:
        raise SourceError("its models are compiled for different devices; package them apart")
    return _Reader(archive, external).contents(models) if models else None


class _Reader:
    def __init__(self, archive: Archive, external: ExternalWeights | None) -> None:
        self._archive, self._external = archive, external
        self._obstacle: str | None = None
        self._views: list[View] = []
        self._duplicates = Duplicates()
        # By reason and certainty: each tensor's name and size.
        self._unshared: dict[tuple[str, bool], dict[str, int]] = defaultdict(dict)
        self._whole: list[Unshared] = []

    def contents(self, models: Sequence[_Model]) -> Contents:
        codes = tuple(map(self._code, models))
        unshared = self._whole + [
            Unshared(reason, sum(sizes.values()), tuple(sizes), certain)
            for (reason, certain), sizes in self._unshared.items()
        ]
        sources = [text for model in models for text in model.sources]
        return Contents(
            "AOTInductor package",
            tuple(self._views),
            models[0].target,
            codes,
            tuple(unshared),
            self._external.notes(sources) if self._external else (),
            obstacle=self._obstacle,
        )

    def _code(self, model: _Model) -> Code:
        library = Library(model.library)
        code = Code(model.name, "private", model.library_name, library.image(), model.files)
        weights, table = library.weights(), None
        try:
            table = read_table(model.wrapper)
            views = iter(self._stored_views(model, table, weights))
        except UnrecognisedError as reason:
            if self._external or model.blob or model.pickles or (table and not table.has_weights):
                raise SourceError(f"it cannot be given its weights: {reason}") from None
            size = (weights or model.library).size
            self._whole.append(Unshared(f"each client loads the whole model: {reason}", size, ()))
            return dataclasses.replace(code, private_bytes=size)

        findings = find_writes(model.wrapper, model.operators, len(table.entries))
        constants = []
        for index, entry in enumerate(table.entries):
            if entry.folded:
                self._unshared[_FOLDED, True][entry.name] = entry.reach()
                continue
            uses = tuple(sorted(findings.uses[index], key=repr))
            why = findings.private.get(index)
            if why:
                self._unshared[why, True][entry.name] = entry.size
            elif uses:
                operators = " or ".join(sorted({use.operator for use in uses}))
                why_not = f"private only where the schema of {operators} says that it writes them"
                self._unshared[why_not, False][entry.name] = entry.size
            constants.append(Constant(entry.key, len(self._views), bool(why), uses))
            self._views.append(next(views))
        route, image = library.route(weights if table.has_weights and constants else None)
        return dataclasses.replace(
            code,
            route=route,
            library=image,
            constants=tuple(constants),
            folded=tuple(entry.key for entry in table.entries if entry.folded),
            digest=model.digest(),
        )

    def _stored_views(self, model: _Model, table: Table, weights: Span | None) -> list[View]:
        """One for each constant that is not folded."""
        stored = _stored(table, model.target.device)
        if table.has_weights and self._external:
            raise UsageError(
                "the package has its own weights; leave --weights out, or compile it with "
                "aot_inductor.package_constants_in_so=False"
            )
        if self._external:
            return self._external.fit(stored)
        if model.pickles and not table.has_weights:
            return from_pickles(self._archive, model.pickles).fit(stored)
        if stored and not (table.has_weights or model.blob):
            self._obstacle = "it holds no weights; give it a checkpoint with --weights"
            return [_view(entry, Span(-1, index, entry.size)) for index, entry in enumerate(stored)]
        views = []
        spans = _locate(stored, weights if table.has_weights else model.blob)
        for entry, span in zip(stored, spans, strict=True):
            view = _view(entry, span)
            # A package repeats a storage for each view of it, and for each model that uses it.
            partial = entry.storage_offset > 0 or entry.reach() + _PADDING <= entry.size
            storage = self._duplicates.first_like(view.storage, model.name, partial=partial)
            views.append(dataclasses.replace(view, storage=storage))
        return views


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
