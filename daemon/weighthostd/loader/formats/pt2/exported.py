"""Archives from `torch.export.save`: a graph in JSON, and each storage as a member of its own."""

import hashlib
import re
from typing import Any

from weighthost._common import render
from weighthost._protocol import MAX_TENSORS
from weighthost._protocol.manifest import Constant, Target
from weighthost._protocol.names import CPU
from weighthost._protocol.reports import Unshared
from weighthost.errors import SourceError
from weighthostd.loader.contents import Code, Contents, Image, Storage, View
from weighthostd.loader.formats.checkpoints.pickled import checked_view
from weighthostd.loader.formats.duplicates import Duplicates
from weighthostd.loader.formats.zips import Archive

# The archive's own numbering, torch._export.serde.schema.ScalarType.
_FIRST = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
DTYPES = dict(enumerate(_FIRST, start=1)) | {
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
STRIDED = 7

_MAYBE_WRITTEN = "buffers are private where the graph may write them"


def read(archive: Archive) -> Contents:
    models = [model for name in archive for model in re.findall(r"^models/([^/]+)\.json\Z", name)]
    if not models:
        raise SourceError(
            "the archive holds no compiled model, exported program or checkpoint; make one with "
            "torch._inductor.aoti_compile_and_package, torch.export.save or torch.save"
        )
    views: list[View] = []
    codes, devices, buffers, duplicates = [], set(), {}, Duplicates()
    for model in models:
        constants, storages = [], dict[str, Storage]()
        for table in ("weights", "constants"):
            for name, entry in _entries(archive, f"data/{table}/{model}_{table}_config.json"):
                try:
                    member, meta = f"data/{table}/{entry['path_name']}", _plain(name, entry)
                    device = str(meta["device"]["type"])
                    devices.add(device)
                    if member not in storages:
                        storage = Storage(archive.span(member), device == CPU)
                        storages[member] = duplicates.first_like(storage, model)
                    view = _view(name, meta, storages[member])
                except (LookupError, TypeError, ValueError) as error:
                    raise SourceError(f"its entry for {name} is damaged ({error!r})") from None
                if not entry.get("is_param"):
                    buffers[name] = view.storage.size
                constants.append(Constant(f"{table}/{name}", len(views)))
                views.append(view)
        graph = archive.span(f"models/{model}.json")
        image = Image(graph.size, ((0, graph),))
        digest = hashlib.sha256(graph.read()).digest()
        shown = render.plain(model)
        codes.append(Code(shown, "exported", "graph.json", image, (), (*constants,), digest=digest))
    private = Unshared(_MAYBE_WRITTEN, sum(buffers.values()), tuple(buffers), certain=False)
    unshared = (private,) if buffers else ()
    target = Target(render.plain(min(devices - {CPU}, default=CPU)))
    return Contents("exported program", tuple(views), target, tuple(codes), unshared)


def _entries(archive: Archive, member: str) -> list[tuple[str, Any]]:
    if member not in archive:
        raise SourceError("it was exported by a torch before 2.9; load and save it with this one")
    try:
        entries = list(archive.json(member)["config"].items())
        "".join(name for name, _ in entries).encode()
    except (LookupError, TypeError, AttributeError, ValueError):
        raise SourceError(f"its {member} is damaged; copy it again") from None
    if len(entries) > MAX_TENSORS:
        raise SourceError(f"it has {len(entries)} tensors, over the limit of {MAX_TENSORS}")
    return entries


def _plain(name: str, entry: Any) -> Any:
    if entry["use_pickle"] or entry["tensor_meta"]["layout"] != STRIDED:
        raise SourceError(
            f"{name} is a pickled object or a tensor subclass, which cannot be shared; compile "
            "the program with torch._inductor.aoti_compile_and_package"
        )
    return entry["tensor_meta"]


def _view(name: str, meta: Any, storage: Storage) -> View:
    shape, strides = (tuple(each["as_int"] for each in meta[key]) for key in ("sizes", "strides"))
    dtype, offset = DTYPES[meta["dtype"]], meta["storage_offset"]["as_int"]
    return checked_view(name, storage, dtype, shape, strides, offset)
