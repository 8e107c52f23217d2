"""Having vLLM load a source as usual, into a model that lives only until it is published."""

import copy
import gc
import json
import time
from collections.abc import Iterator
from typing import Any

from vllm.config import CompilationMode, set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from weighthost._common import heap, render
from weighthost._common.patches import patch
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS
from weighthost._eager.description import Description
from weighthost._eager.slots import ATTRIBUTES, Place, places_of
from weighthost._model.attach import attach
from weighthost._model.model import Model, attached_of
from weighthost._protocol.messages import ConfigurationFile
from weighthost._publish.replica import Contents
from weighthost.errors import IncompatibleError, MismatchError
from weighthost.integrations._huggingface.belongings import differing_settings
from weighthost.integrations._vllm import filling
from weighthost.integrations._vllm.options import Options, stock_load_config
from weighthost.integrations._vllm.sources import Checkpoint, Source


class Conversion(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader, for a checkpoint. `config` is the engine's, from before any model."""

    def __init__(self, config: Any, source: Source, options: Options) -> None:
        super().__init__(stock_load_config(config.load_config))
        self._config, self._source, self._options = config, source, options
        self._model: Any = None
        self._buffers: dict[Place, torch.Tensor] = {}
        self._named: dict[str, torch.Tensor] = {}

    def _spare_config(self) -> Any:
        """A model enters its layers in its configuration, so each needs one of its own."""
        config = copy.deepcopy(self._config)
        config.compilation_config.mode = CompilationMode.NONE
        config.load_config = self.load_config
        return config

    def run(self) -> Contents:
        config = self._spare_config()
        with set_current_vllm_config(config):
            empty = filling.empty_model(config)
        config = self._spare_config()
        with set_current_vllm_config(config):
            model = self._load(config)
        description, wanted = Description(model), filling.unfilled(empty)
        tensors = [
            [*place, description.value(place.name, tensor)]
            for place, _, tensor in places_of(model, filling.REGISTRIES, torch.Tensor | None)
            if not (tensor is not None and tensor.is_meta)
            and (place in wanted or self._has_filled(place, tensor))
        ]
        scalars = [[*at, value] for at, value in _scalars(model) if (at, value) not in self._before]
        described = {"modules": filling.outline(empty), "tensors": tensors, "scalars": scalars}
        files = [ConfigurationFile(filling.DESCRIPTION, json.dumps(described).encode())]
        self._named = description.hosted
        _check_can_be_hosted(model, self._named, torch.device(config.device_config.device))
        return Contents(list(self._named.items()), files, in_steps=True)

    def _load(self, config: Any) -> Any:
        assert isinstance(self._source, Checkpoint)
        model = self.load_model(config, config.model_config)
        self._source.check_unchanged(config.model_config)
        return model

    def close(self) -> None:
        # vLLM's registries may keep the layers, which must not keep the memory.
        parameters = self._model.parameters() if self._model is not None else ()
        for tensor in (*self._named.values(), *parameters):
            if not tensor.is_meta:
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        self._model, self._named, self._buffers = None, {}, {}
        gc.collect()
        heap.trim()
        torch.cuda.empty_cache()

    def create_model(self, *args: Any, **kwargs: Any) -> Any:
        """Also notes what the model is like before it is filled."""
        self._model = model = super().create_model(*args, **kwargs)
        self._before = {*_scalars(model)}
        self._buffers = {
            place: tensor.clone()
            for place, owner, tensor in places_of(model, [BUFFERS])
            if not (place.is_persistent(owner) or tensor.is_meta)
        }
        return model

    def _has_filled(self, place: Place, tensor: torch.Tensor | None) -> bool:
        """Each engine makes its own rotary tables and workspaces, to suit its limits."""
        if tensor is None or place.registry == ATTRIBUTES:
            return False
        return place not in self._buffers or not filling.are_same(self._buffers[place], tensor)


class VersionConversion(Conversion):
    """Takes the weights from a hosted version."""

    def _load(self, config: Any) -> Any:
        with attach(str(self._source), socket=self._options.socket) as hosted:
            _check_configuration(hosted, config.model_config)
            self._hosted = hosted
            return self.load_model(config, config.model_config)

    def get_all_weights(self, *_: Any) -> Iterator[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = time.perf_counter()
        for name, view in self._hosted.state_dict().items():
            # A published module brings its rotary tables, which no checkpoint has.
            if not name.endswith("inv_freq"):
                yield name, view.clone()  # Some models rearrange what they read, in place.

    def load_weights(self, model: Any, model_config: Any) -> None:
        """vLLM would leave whatever a version lacks uninitialised, and say nothing."""
        expected = dict(model.named_parameters())
        # A fused layer counts as loaded once any of its pieces is.
        layers = [each for each in model.modules() if isinstance(each, LinearBase)]
        marked = {id(each) for layer in layers for each in layer.parameters(recurse=False)}

        def checked(load: Any, weights: Any) -> Any:
            for each in expected.values():
                if id(each) in marked:
                    each.data.fill_(float("nan"))
            loaded = load(weights)
            lacking = [
                name
                for name, each in expected.items()
                if loaded is not None and each.numel()
                if name not in loaded or each.data.isnan().any()
            ]
            if lacking:
                raise MismatchError(
                    f"{self._source} has no values, or NaN, for some "
                    f"or all of {render.some(lacking, 4)}; give it all of the model's tensors"
                )
            return loaded

        # vLLM checks a quantised model itself, where `enable_weights_track` asks for that.
        if model_config.quantization is None:
            patch(model, "load_weights", checked)
        else:
            self.enable_weights_track = True
        super().load_weights(model, model_config)


def _scalars(model: Any) -> Iterator[tuple[tuple[str, str], object]]:
    for place, _, value in places_of(model, [ATTRIBUTES], object):
        if type(value) in (bool, int, float, str) and place.attribute != "training":
            yield (place.prefix, place.attribute), value


def _check_configuration(hosted: Model, model_config: Any) -> None:
    theirs = attached_of(hosted).lease.files().get("config.json")
    ours = get_hf_file_to_dict("config.json", model_config.model, model_config.revision)
    if theirs is None or ours is None:
        return
    differences = differing_settings(json.dumps(ours).encode(), theirs)
    # A trainer aligns these with its tokenizer.
    if differences := [each for each in differences if not each.endswith("_token_id")]:
        raise MismatchError(
            f"the config.json of {hosted.name}@{hosted.version} differs from that of "
            f"{model_config.model} in {render.some(differences, 4)}; start an engine whose MODEL "
            "has that configuration"
        )


def _check_can_be_hosted(model: Any, named: dict[str, torch.Tensor], device: torch.device) -> None:
    filled = {name: each for name, each in named.items() if each.numel()}
    if elsewhere := [name for name, each in filled.items() if each.device.type != device.type]:
        raise IncompatibleError(
            f"this model keeps {render.some(elsewhere, 4)} off its {device.type} device, so it "
            "cannot be shared; use another --load-format"
        )
    if any(hasattr(each, "cpu_linear") and not each.weight.numel() for each in model.modules()):
        raise IncompatibleError(
            "vLLM's build for the CPU packs the weights into memory of its own, so they cannot be "
            "shared; use another --load-format"
        )
