"""From a request's open files to their `Contents`: where each tensor's bytes lie, and any code.

`read` tells each file's format by its first bytes, never by its name, and hands it to a module of
`checkpoints/` or to `pt2/`. Both read zip files through `zips`. Nothing here copies weights or runs
what a file names. Where a tensor's bytes are not in the file as they will be hosted, `rewritten`
computes them as the loader reads. For `--dtype`, it asks the model's library through `libraries`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from weighthost._common import render
from weighthost._protocol import MAX_CONFIGURATION_BYTES
from weighthost._protocol.loading import CONFIGURATION, HEADER
from weighthost._protocol.messages import Load, Origin
from weighthost._segments.spans import Span
from weighthost._source.folders import DISTRIBUTED_INDEX, PIPELINE_INDEX
from weighthost.errors import MismatchError, SourceError, UsageError
from weighthostd.loader.contents import Contents, View
from weighthostd.loader.formats import rewritten, small_files
from weighthostd.loader.formats.checkpoints import distributed, pickled, safetensors, shards
from weighthostd.loader.formats.checkpoints.nests import EVERYTHING
from weighthostd.loader.formats.pt2 import exported, package
from weighthostd.loader.formats.pt2.external_weights import ExternalWeights
from weighthostd.loader.formats.zips import Archive
from weighthostd.loader.streams import Report, spans_of

# What is often mistaken for weights, by its first bytes.
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file; run `git lfs pull`",
    b"<": "an HTML or XML page, probably a server's error; download it again",
    b"gguf": "a GGUF file, which torch cannot run; load the model's safetensors instead",
    b"\x80": "a plain pickle; save the weights with torch.save or safetensors",
    b"{": "JSON, but no index of shards with a weight_map; give the model's folder",
}

Files = Mapping[str, Span]


def read(request: Load, fds: Sequence[int], report: Report = lambda done, total: None) -> Contents:
    source, dtype = request.source, request.dtype
    key = None if request.inherits_key else request.key
    spans = spans_of(request, fds, report)
    own, others = spans[: source.count], spans[source.count : request.origin_descriptors]
    small = dict(zip(request.small_files, spans[request.origin_descriptors :], strict=True))
    if request.weights is not None:
        weights = _read_source(request.weights, others, small, key)
        if weights.codes:
            raise UsageError(f"--weights takes a checkpoint, and {request.weights.path} is a .pt2")
        return _read_package(source, own, weights, dtype)
    if source.files[:1] == (PIPELINE_INDEX,):
        return _read_pipeline(source, own, small, key, dtype)
    if request.inherits_key:
        contents = _read_with_kept_key(request, own, small)
    else:
        contents = _read_source(source, own, small, key)
    if contents.codes and key is not None:
        raise UsageError(f"--key picks a part of a checkpoint, and {source.path} is a .pt2")
    if contents.codes and request.inherits_dtype:
        return contents
    if contents.codes and dtype is not None:
        raise UsageError(
            f"{source.path} was compiled or exported for the dtypes that it has; leave --dtype out"
        )
    return rewritten.convert(contents, dtype)


def _read_with_kept_key(request: Load, spans: Sequence[Span], small: Files) -> Contents:
    """The name's key counts only as a dict of the file. In a tensor's name, it may be chance."""
    source, key = request.source, request.key
    if key == EVERYTHING:
        return _read_source(source, spans, small, key)
    with contextlib.suppress(SourceError):
        contents = _read_source(source, spans, small, key)
        if f"{contents.key}.".startswith(f"{key}."):
            return _noting(contents, f"the weights are those under {key!r}, as before")
    return _noting(_read_source(source, spans, small), f"it lacks the name's --key, {key!r}")


def _noting(contents: Contents, note: str) -> Contents:
    return dataclasses.replace(contents, notes=(render.plain(note), *contents.notes))


def _read_package(
    origin: Origin, spans: Sequence[Span], weights: Contents, dtype: str | None
) -> Contents:
    """A package that gets its weights, and their small files, from a checkpoint."""
    config = dict(weights.files).get("config.json")
    external = ExternalWeights(weights.views, dtype, config.read() if config else None)
    own = _read_source(origin, spans, {}, external=external)
    if not own.codes or own.codes[0].route == "exported":
        raise UsageError(
            f"--weights is for a compiled .pt2, and {origin.path} is a checkpoint or an exported "
            "program, which has its own weights; leave --weights out"
        )
    notes = weights.notes + own.notes
    return dataclasses.replace(
        own, notes=notes, files=weights.files, small_files=weights.small_files
    )


def _read_pipeline(
    origin: Origin, spans: Sequence[Span], small: Files, key: str | None, dtype: str | None
) -> Contents:
    """Each component's tensors are named after its subfolder, as in `unet.conv_in.weight`."""
    if key is not None:
        raise UsageError(f"{origin.path} is a pipeline; take a component with --subfolder")
    components: dict[str, dict[str, Span]] = {}
    small = dict(small)
    for path, span in zip(origin.files, spans, strict=True):
        folder, _, name = path.partition("/")
        if name:
            components.setdefault(folder, {})[name] = span
        else:
            small[path] = span
    views: list[View] = []
    notes = [*map(render.plain, origin.notes)]
    for folder, files in components.items():
        config = small.get(f"{folder}/config.json")
        inner = Origin(f"{origin.path}/{folder}", tuple(files))
        part = _read_source(inner, [*files.values()], {"config.json": config} if config else {})
        if part.codes:
            raise SourceError(f"cannot load {inner.path}: it is a .pt2, not a checkpoint")
        small |= {f"{folder}/{name}": span for name, span in part.small_files}
        part = rewritten.convert(part, dtype)
        views += (dataclasses.replace(view, name=f"{folder}.{view.name}") for view in part.views)
        notes += (render.plain(f"{folder}: {note}") for note in part.notes)
    with _blaming(origin.path):
        whole = shards.finish(Contents("diffusers pipeline", tuple(views), notes=tuple(notes)))
        return small_files.added(whole, small)


def _read_source(
    origin: Origin,
    spans: Sequence[Span],
    small: Files,
    key: str | None = None,
    external: ExternalWeights | None = None,
) -> Contents:
    files = dict(zip(origin.files[1:], spans[1:], strict=True))
    small = {**small, **{name: files.pop(name) for name in CONFIGURATION if name in files}}
    main = f"{origin.path} ({origin.files[0]})" if origin.files else origin.path
    if origin.files[:1] == (DISTRIBUTED_INDEX,):
        with _blaming(origin.path):
            contents = distributed.read(spans[0], {n: f.on_disk() for n, f in files.items()}, key)
    elif files:
        parts = {}
        for name, span in files.items():
            with _blaming(f"{origin.path} ({name})"):
                parts[name] = _read_file(span, None, None)
        with _blaming(main):
            contents = shards.under(shards.join(spans[0], parts), key)
    else:
        with _blaming(main):
            contents = _read_file(spans[0], key, external)
    with _blaming(main):
        contents = contents if contents.codes else shards.finish(contents)
    notes = (*map(render.plain, origin.notes), *contents.notes)
    with _blaming(origin.path):
        if contents.format.startswith("safetensors") and _is_for_torchao(small.get("config.json")):
            for at, span in enumerate(files.values() or spans[:1]):
                small[f"{at}{HEADER}"] = safetensors.header_of(span)
        return small_files.added(dataclasses.replace(contents, notes=notes), small)


def _is_for_torchao(config: Span | None) -> bool:
    """Only the files' metadata says how torchao's tensors are put together again."""
    if config is None or config.size > MAX_CONFIGURATION_BYTES:
        return False
    return b'"torchao"' in config.read()


def _read_file(file: Span, key: str | None, external: ExternalWeights | None) -> Contents:
    start = file.part(0, min(file.size, 512)).read()
    if not start:
        raise SourceError("the file is empty; copy it again")
    if start.startswith(b"PK\x03\x04"):
        archive = Archive(file.on_disk())
        if "data.pkl" in archive:
            return pickled.checkpoint(pickled.Pickle.in_archive(archive), key)
        return package.read(archive, external) or exported.read(archive)
    if pickled.is_legacy(start):
        return pickled.checkpoint(pickled.Pickle.in_legacy_file(file.on_disk()), key)
    if start[8:9] == b"{" and b"\0" in start[:8]:
        return shards.under(safetensors.read(file), key)
    for sign, what in _OTHER_FILES.items():
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(sign):
            raise SourceError(f"it is {what}")
    raise SourceError("it is not a .pt2 package, a safetensors file or a torch.save file")


@contextlib.contextmanager
def _blaming(file: str) -> Iterator[None]:
    try:
        yield
    except (SourceError, MismatchError) as error:
        raise type(error)(render.plain(f"cannot load {file}: {error}")) from None
