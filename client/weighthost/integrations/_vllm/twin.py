"""Deciding what a build carries, by one rule.

Beside the model that vLLM loads stands a twin, which is put together as an engine's model will be.
The build carries whatever loading has made and the twin then lacks, wherever the model keeps it.
"""

import hashlib
from typing import Any

from vllm.config import set_current_vllm_config

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS
from weighthost._eager.description import Description, Rebuilder
from weighthost._eager.slots import places_of
from weighthost._eager.tensors import is_dense, is_record
from weighthost.errors import IncompatibleError
from weighthost.integrations._vllm import filling
from weighthost.integrations._vllm.differences import (
    ABSENT,
    Comparison,
    Difference,
    are_alike,
    bits,
    is_meta,
    name_of,
)


class Twin:
    """An empty model of this `config`. `hosted` has the tensors that `describe` names."""

    def __init__(self, config: Any) -> None:
        self._config, self._device = config, torch.device(config.device_config.device)
        self._twin = filling.empty_model(config)
        self.hosted: dict[str, torch.Tensor] = {}

    def stand_beside(self, model: Any) -> None:
        """Note what a `model` that has yet to be loaded has made for itself, such as workspaces."""
        self._model = model
        self._own = {
            path: ours.clone() if is_dense(ours) else ours
            for path, ours, theirs in self._compare().differences
            if not is_meta(theirs)
        }

    def describe(self) -> dict[str, Any]:
        """The rows that `filling` reads, and what is `fixed`: what a swap could not bring."""
        outline, loaded = filling.outline(self._twin), self._compare()
        description = Description(self._model)
        self.hosted = hosted = description.hosted
        rebuilder = Rebuilder(self._twin, lambda name: hosted[name].detach(), self._device)

        def carry(comparison: Comparison, differences: list[Difference]) -> list[Any]:
            rows = [_row(description, comparison, each) for each in differences]
            self._check_devices()
            filling.put_rows(rebuilder, rows)
            return rows

        before = carry(loaded, self._weights_in(loaded))
        with set_current_vllm_config(self._config):
            watched = filling.take_last_step(rebuilder, self._config.model_config, hosted)
        left = self._compare()
        after = carry(left, [each for each in left.differences if self._lacks(each, watched)])
        del left  # It holds the twin's own tensors, which would count as derived.

        fixed = {
            name_of(each.path): repr(each.ours)
            for each in loaded.differences
            if type(each.ours) in (bool, int, float, str) and self._is_from_loading(each)
        }
        fixed |= {name_of(path): repr(node) for path, *node in after}
        for name in watched.derived_from():
            fixed[name] = hashlib.sha256(bits(hosted[name]).cpu().numpy().data).hexdigest()
        return {"modules": outline, "before": before, "after": after, "fixed": fixed}

    def _compare(self) -> Comparison:
        settings = self._config, *filter(is_record, vars(self._config).values())
        return Comparison(self._model, self._twin, without=settings)

    def _is_from_loading(self, each: Difference) -> bool:
        return each.path not in self._own or not are_alike(self._own[each.path], each.ours)

    def _weights_in(self, loaded: Comparison) -> list[Difference]:
        """The tensors that vLLM's last step may read: parameters, their views, filled buffers."""
        places = places_of(self._model)
        stored = {id(tensor) for place, owner, tensor in places if place.is_persistent(owner)}
        return [
            each
            for each in loaded.differences
            if isinstance(each.ours, torch.Tensor)
            if id(each.ours) in stored
            or is_meta(each.theirs)
            or (BUFFERS in each.path and self._is_from_loading(each))
        ]

    def _lacks(self, each: Difference, watched: filling.Watched) -> bool:
        if not (is_dense(each.ours) and is_dense(each.theirs)):
            return self._is_from_loading(each)
        if watched.has_derived(each.theirs):  # Updates reach it only if it is hosted.
            return bool(each.ours.device.type == self._device.type)
        # Any other tensor that the last step has made is a workspace, or a constant.
        has_changed = each.path in self._own and self._is_from_loading(each)
        return has_changed and not are_alike(each.ours, each.theirs)

    def _check_devices(self) -> None:
        kind = self._device.type
        filled = {name: each for name, each in self.hosted.items() if each.numel()}
        if elsewhere := [name for name, each in filled.items() if each.device.type != kind]:
            raise IncompatibleError(
                f"this model keeps {render.some(elsewhere, 4)} off its {kind} device, so it "
                "cannot be shared; use another --load-format"
            )


def _row(description: Description, comparison: Comparison, each: Difference) -> list[Any]:
    if each.ours is ABSENT:
        return [each.path]
    if id(each.ours) in comparison.paths:  # The twin has an object of its own for this one.
        return [each.path, {"path": comparison.paths[id(each.ours)]}]
    description.opaque.clear()
    node = description.value(name_of(each.path), each.ours)
    # What is opaque in a tensor's attributes serves only its loading.
    if description.opaque and not is_dense(each.ours):
        raise IncompatibleError(
            f"vLLM makes {render.some(description.opaque, 4)} as it loads, which no other engine "
            "can be given, so this model cannot be shared; use another --load-format"
        )
    return [each.path, node]
