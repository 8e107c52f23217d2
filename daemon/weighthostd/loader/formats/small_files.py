"""The files that a version has besides its weights: its configuration, tokenizer and the like."""

import dataclasses
from collections.abc import Mapping

from weighthost._common import render
from weighthost._protocol import MAX_CONFIGURATION_BYTES
from weighthost._protocol.loading import CONFIGURATION, MAX_SMALL_BYTES, MAX_SMALL_FILES
from weighthost._segments.reusable import ReusableParts
from weighthost._segments.spans import Span
from weighthost._source.folders import is_inside
from weighthost.errors import SourceError
from weighthostd.loader.contents import Contents
from weighthostd.loader.formats.checkpoints.shards import parse_json

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def added(contents: Contents, files: Mapping[str, Span]) -> Contents:
    """Check a folder's files, by their relative paths, and add them to `contents`."""
    configuration, notes = [], contents.notes
    for name in filter(files.__contains__, CONFIGURATION):
        if files[name].size > MAX_CONFIGURATION_BYTES:
            limit = render.size(MAX_CONFIGURATION_BYTES)
            raise SourceError(f"its {name} is over the limit of {limit}")
        span = _unmarked(name, files[name])
        if name != "config.json" and not span.read().strip():
            notes += (f"{name} is empty, and is left out",)
            continue
        parse_json(span, f"its {name}")
        configuration.append((name, span))
    # Released clients write each file under its base name, so the top folder's have to come last.
    rest = sorted(files.keys() - set(CONFIGURATION), key=lambda name: (-name.count("/"), name))
    if len(rest) > MAX_SMALL_FILES or sum(files[name].size for name in rest) > MAX_SMALL_BYTES:
        raise SourceError("its small files have grown beyond their limit; load it again")
    if not all(name and is_inside(name) for name in rest):
        raise SourceError("one of its small files is outside its folder")
    small = tuple((name, _unmarked(name, files[name])) for name in rest)
    return dataclasses.replace(contents, files=(*configuration,), small_files=small, notes=notes)


def _unmarked(name: str, file: Span) -> Span:
    """Editors on Windows put a byte-order mark into JSON, where transformers cannot read it."""
    count = len(_BYTE_ORDER_MARK)
    if name.endswith(".json") and file.part(0, min(count, file.size)).read() == _BYTE_ORDER_MARK:
        return file.part(count, file.size - count)
    return file


def for_version(contents: Contents, reusable: ReusableParts) -> tuple[tuple[str, Span], ...]:
    """A new version's small files. Weights that come alone keep those of the current version."""
    if contents.files or contents.small_files or contents.codes or not reusable.current:
        return contents.small_files
    return tuple(
        (file.name, Span(reusable.fds[file.descriptor], file.offset, file.size))
        for file in reusable.current.files
        if file.name not in CONFIGURATION
    )
