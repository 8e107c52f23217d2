"""Making one checkpoint of its files."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from weighthost._common import render
from weighthost._protocol import MAX_TENSORS
from weighthost._protocol.names import bare_keys
from weighthost._segments.spans import Span
from weighthost.errors import SourceError
from weighthostd.loader.contents import Contents, View
from weighthostd.loader.formats.checkpoints.nests import Leaf, pick


def parse_json(file: Span, what: str = "it") -> Any:
    try:
        return json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{what} is not valid JSON ({error}); copy it again") from None


def join(index: Span, parts: Mapping[str, Contents]) -> Contents:
    """The index says which shard's tensor counts, if two shards have the same name."""
    where = parse_json(index)["weight_map"]
    views: dict[str, View] = {}
    for shard, part in parts.items():
        if part.codes:
            raise SourceError(f"its shard {shard} is a .pt2, not a checkpoint")
        views |= {view.name: view for view in part.views if where.get(view.name, shard) == shard}
    if missing := [f"{name} in {shard}" for name, shard in where.items() if name not in views]:
        raise SourceError(
            f"it lists tensors that their shards lack: {render.some(missing, 4)}; the files are "
            "not of one save, so copy them again"
        )
    first = next(iter(parts.values()))
    notes = tuple(dict.fromkeys(note for part in parts.values() for note in part.notes))
    return Contents(f"{first.format} in {len(parts)} shards", (*views.values(),), notes=notes)


def under(contents: Contents, key: str | None) -> Contents:
    """In a checkpoint without nests, a key is a prefix of the tensors' names."""
    if key is None:
        return contents
    leaves = [Leaf((view.name,), 0, functools.partial(_renamed, view)) for view in contents.views]
    return dataclasses.replace(contents, views=pick(contents.format, leaves, key).views)


def _renamed(view: View, name: str) -> View:
    return view if name == view.name else dataclasses.replace(view, name=name)


def finish(contents: Contents) -> Contents:
    """Check a whole checkpoint, and take the wrappers' prefixes off its names."""
    if not contents.views:
        raise SourceError("it holds no tensors")
    if len(contents.views) > MAX_TENSORS:
        raise SourceError(f"it has {len(contents.views)} tensors, over the limit of {MAX_TENSORS}")
    for view in contents.views:
        # JSON can spell half of a surrogate pair, which msgpack cannot.
        if not view.name.isascii() and any("\ud800" <= char <= "\udfff" for char in view.name):
            raise SourceError(f"the name of its tensor {view.name} is not valid text")
    names = bare_keys(view.name for view in contents.views)
    views = (_renamed(view, names[view.name]) for view in contents.views)
    return dataclasses.replace(contents, views=tuple(views))
