"""Having vLLM load a source as usual, into a model that lives only until it is published."""

import gc
import json
import time
from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from weighthost._common import heap, render, storages
from weighthost._common.patches import patch, replace
from weighthost._common.torch import torch
from weighthost._eager.tensors import is_dense
from weighthost._model.attach import attach
from weighthost._model.model import Model, attached_of
from weighthost._protocol.messages import ConfigurationFile
from weighthost._publish.replica import Contents
from weighthost.errors import IncompatibleError, MismatchError
from weighthost.integrations._huggingface.belongings import differing_settings
from weighthost.integrations._vllm import filling
from weighthost.integrations._vllm.options import Options
from weighthost.integrations._vllm.sources import Checkpoint, Source
from weighthost.integrations._vllm.twin import Twin


class Conversion(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader, for a checkpoint. `config` is the engine's, from before any model."""

    enable_weights_track: bool | None

    def __init__(self, config: Any, source: Source, options: Options) -> None:
        configs = [filling.spare_config(config) for _ in range(2)]
        if isinstance(source, Checkpoint):
            for each in configs:
                each.model_config.model, each.model_config.revision = source.locations[0][:2]
        self._config, self._twin = configs[0], Twin(configs[1])
        super().__init__(self._config.load_config)
        self._source, self._options = source, options
        self._model: Any = torch.nn.Module()
        self._may_lack_weights = False
        # vLLM checks a quantised model only on request. The check changes what the layers keep, so
        # every source gets it, but a checkpoint may fail it wherever vLLM would not have looked.
        if self._config.model_config.quantization and not self.enable_weights_track:
            self.enable_weights_track = True
            self._may_lack_weights = isinstance(source, Checkpoint)

    def run(self) -> Contents:
        # In its other modes vLLM keeps records for reloading in place, which no build allows.
        with set_current_vllm_config(self._config), replace(envs, "VLLM_RELOAD_MODE", "layerwise"):
            self._load()
        modules = self._model.modules()
        if any(hasattr(each, "cpu_linear") and not each.weight.numel() for each in modules):
            raise IncompatibleError(
                "vLLM's build for the CPU packs the weights into memory of its own, so they cannot "
                "be shared; use another --load-format"
            )
        described = json.dumps(self._twin.describe()).encode()
        files = [ConfigurationFile(filling.DESCRIPTION, described)]
        return Contents(list(self._twin.hosted.items()), files, in_steps=True)

    def _load(self) -> None:
        assert isinstance(self._source, Checkpoint)
        self.load_model(self._config, self._config.model_config)
        self._source.check_unchanged()

    def close(self) -> None:
        # vLLM's registries may keep the layers, which must not keep the memory.
        for each in filter(is_dense, (*self._twin.hosted.values(), *self._model.parameters())):
            storages.exchange(each.untyped_storage(), torch.UntypedStorage(0, device=each.device))
        self.__dict__.clear()
        gc.collect()
        heap.trim()
        torch.cuda.empty_cache()

    def create_model(self, *args: Any, **kwargs: Any) -> Any:
        self._model = super().create_model(*args, **kwargs)
        self._twin.stand_beside(self._model)
        return self._model

    def track_weights_loading(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().track_weights_loading(*args, **kwargs)
        except ValueError:
            if not self._may_lack_weights:
                raise


class VersionConversion(Conversion):
    """Takes the weights from a hosted version."""

    def _load(self) -> None:
        with attach(str(self._source), socket=self._options.socket) as self._version:
            _check_configuration(self._version, self._config.model_config)
            self.load_model(self._config, self._config.model_config)

    def get_all_weights(self, *_: Any) -> Iterator[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = time.perf_counter()
        for name, view in self._version.state_dict().items():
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

        if model_config.quantization is None:
            with patch(model, "load_weights", checked):
                super().load_weights(model, model_config)
        else:
            super().load_weights(model, model_config)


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
