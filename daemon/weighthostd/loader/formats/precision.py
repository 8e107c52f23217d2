"""`--dtype`: which dtype each of a checkpoint's tensors gets."""

import dataclasses
import re
from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol.names import FLOAT_DTYPES
from weighthostd.loader.contents import Contents, View
from weighthostd.loader.formats import libraries
from weighthostd.loader.formats.checkpoints.shards import parse_json
from weighthostd.loader.formats.rewritten import converted

_SCALE = re.compile(r"scale|absmax|quant_map|zero|SCB")


def convert(contents: Contents, dtype: str | None) -> Contents:
    """The model's library decides, if a config.json names one. Quantisation scales always stay."""
    if dtype is None:
        return contents
    scales, notes = _scales(contents.views), []
    floats = [v for v in contents.views if v.dtype in FLOAT_DTYPES and v.name not in scales]
    targets = {view.name: dtype for view in floats}
    file = dict(contents.files).get("config.json")
    config = parse_json(file) if file else None
    # No library keeps a tensor wider than float32, and asking takes seconds.
    if dtype != "float32" and (library := libraries.owner(config)):
        try:
            targets |= libraries.dtypes_for(config or {}, floats, dtype)
        except libraries.NoAnswerError as error:
            notes.append(
                f"{library} could not say which tensors this model keeps in float32 ({error}), so "
                f"all became {dtype}; load without --dtype if the model has such tensors"
            )
    views = tuple(converted(view, targets.get(view.name)) for view in contents.views)
    if kept := [v.name for v in views if v.dtype in FLOAT_DTYPES and v.dtype != dtype]:
        notes.append(f"not made {dtype}, since the model needs them wider: {render.some(kept, 4)}")
    notes = [*contents.notes, *map(render.plain, notes)]
    return dataclasses.replace(contents, views=views, notes=tuple(notes))


def _scales(views: Sequence[View]) -> set[str]:
    """The tensors that are named like a scale, in a layer that has a quantised weight."""
    quantised = {
        view.name.rpartition(".")[0]
        for view in views
        if len(view.shape) > 1 and re.match(r"u?int(8|16|32)|float[48]", view.dtype)
    }

    def is_scale(name: str) -> bool:
        layer, _, last = name.rpartition(".")
        # bitsandbytes keeps them one level down, as in `weight.absmax`.
        return bool(_SCALE.search(last) and quantised & {layer, layer.removesuffix(".weight")})

    return {view.name for view in views if is_scale(view.name)} if quantised else set()
