"""Folders from `torch.distributed.checkpoint`: an index, and each rank's chunks of each tensor.

Relies on the fields of that package's `Metadata`, and on what lies at a chunk's offset: a
`torch.save` file of that chunk, or a safetensors file of all the chunks that its data file has.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from weighthost._segments.spans import Span
from weighthost.errors import SourceError
from weighthostd.loader import dtypes
from weighthostd.loader.contents import Contents, View
from weighthostd.loader.formats import chunked
from weighthostd.loader.formats.checkpoints import nests, safetensors
from weighthostd.loader.formats.checkpoints.inert import first_pickle, unpickle
from weighthostd.loader.formats.checkpoints.nests import Leaf
from weighthostd.loader.formats.checkpoints.pickled import MAX_DEPTH, Pickle
from weighthostd.loader.formats.zips import Archive

_DAMAGE = ValueError, TypeError, LookupError, AttributeError
_CONVERT = "convert it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save"

# A chunk's offsets in its tensor, and where the chunk is stored.
Places = Sequence[tuple[Any, Any]]


def read(index: Span, files: Mapping[str, Span], key: str | None) -> Contents:
    try:
        leaves = list(_leaves(unpickle(first_pickle(index)).state, files))
        return nests.pick("torch.distributed.checkpoint", leaves, key)
    except _DAMAGE as error:
        raise SourceError(f"its .metadata is not understood ({error!r:.200}); {_CONVERT}") from None


def _leaves(metadata: Any, files: Mapping[str, Span]) -> Iterator[Leaf]:
    places = defaultdict(list)
    for index, stored in metadata["storage_data"].items():
        places[index.state["fqn"]].append((index.state.get("offset"), stored.state))
    paths = metadata.get("planner_data") or {}
    parse = functools.cache(safetensors.read_chunks)
    for name, entry in metadata["state_dict_metadata"].items():
        path = tuple(paths.get(name, (name,)))
        if not (0 < len(path) <= MAX_DEPTH and all(isinstance(each, str | int) for each in path)):
            raise ValueError("a path is malformed")
        if entry.name.endswith("BytesStorageMetadata"):
            yield Leaf(path)
        else:
            shape = _numbers(entry.state["size"])
            view = functools.partial(_view, name, shape, places[name], files, parse)
            yield Leaf(path, math.prod(shape), view)


def _numbers(size: Any) -> tuple[int, ...]:
    """Those of a torch.Size."""
    numbers = tuple(size.arguments[0])
    dtypes.reach("uint8", numbers, numbers, 0)
    return numbers


def _view(
    saved_name: str,
    shape: chunked.Numbers,
    places: Places,
    files: Mapping[str, Span],
    parse: Callable[[Span], tuple[dict[str, View], dict[str, chunked.Numbers]]],
    name: str,
) -> View:
    chunks = {}
    for offsets, stored in places:
        if (file := files.get(stored["relative_path"])) is None:
            raise SourceError(f"it lacks its file {stored['relative_path']!r:.200}; copy it again")
        if stored.get("transform_descriptors"):
            raise SourceError(f"{name} is compressed; {_CONVERT}")
        start, at = int(stored["offset"]), _numbers(offsets)
        rest = file.part(start, file.size - start)
        if (magic := rest.part(0, 9).read()).startswith(b"PK\x03\x04"):
            pickled = Pickle.in_archive(Archive(rest.part(0, int(stored["length"]))))
            chunks[at] = pickled.view(name, pickled.value)
            continue
        views, saved_at = parse(rest) if magic.endswith(b"{") else ({}, {})
        # Of a tensor's several chunks in one file, torch writes only the last.
        if saved_name not in views or saved_at.get(saved_name, at) != at:
            raise SourceError(f"a chunk of {name} is damaged or missing; copy or save it again")
        chunks[at] = dataclasses.replace(views[saved_name], name=name)
    if (whole := chunked.assemble(name, shape, chunks)) is None:
        raise SourceError(f"the chunks of {name} do not form a grid that covers it; {_CONVERT}")
    return whole
