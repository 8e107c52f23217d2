"""The model loader that `--load-format weighthost` names."""

import contextlib
import gc
from typing import Any

import vllm
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from weighthost._common.torch import torch
from weighthost.errors import IncompatibleError
from weighthost.integrations._vllm import LOAD_FORMAT
from weighthost.integrations._vllm.engine import VLLM
from weighthost.integrations._vllm.options import Options, stock_load_config

# By the id of an engine's configuration. vLLM makes a new loader for each of its two calls.
_hosted_early: dict[int, Any] = {}


class Loader(BaseModelLoader):  # type: ignore[misc]
    """Imports the rest on first use, since every vLLM imports this module, of whatever release."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        if VLLM.is_too_old(vllm.__version__):
            raise IncompatibleError(
                f"--load-format weighthost needs vLLM {VLLM.oldest} or later, and "
                f"this is {vllm.__version__}; upgrade vLLM"
            )
        self._options = Options.of(load_config)
        self._stock = DefaultModelLoader(stock_load_config(load_config))

    def download_model(self, model_config: Any) -> None:
        self._stock.download_model(model_config)

    def get_external_weight_memory(self, vllm_config: Any) -> int:
        """A GPU's worker asks this, and then notes how much memory is free.

        The shard is hosted by then, so it counts exactly once, whichever engine loads it. It is
        also loaded outside the pool of vLLM's sleep mode, which could not free it step by step.
        """
        from vllm.v1.worker import workspace

        from weighthost.integrations._vllm.worker import HeldShard

        reserved = torch.cuda.memory_reserved()
        # Some layers ask for a workspace as they are built, and the worker has none yet.
        workspace.init_workspace_manager(torch.device(vllm_config.device_config.device))
        try:
            held = _hosted_early[id(vllm_config)] = HeldShard(vllm_config)
        finally:
            workspace.reset_workspace_manager()
        # What the spare models free after the worker's note would be given to the KV cache twice.
        gc.collect()
        torch.cuda.empty_cache()
        # They leave a little that the engine's model will use, such as rotary tables.
        size = held.size + torch.cuda.memory_reserved() - reserved
        with contextlib.suppress(ImportError):  # Later releases may redo the budget from this.
            from vllm.preload.utils import record_external_weight_charge

            record_external_weight_charge(LOAD_FORMAT, size)
        return size

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        from weighthost.integrations._vllm.worker import HeldShard

        # A draft model borrows from its target, and each engine loads its own.
        if draft := vllm_config.speculative_config:
            if model_config is draft.draft_model_config is not draft.target_model_config:
                return self._stock.load_model(vllm_config, model_config, prefix)
            draft.draft_load_config = draft.draft_load_config or self._stock.load_config
        held = _hosted_early.pop(id(vllm_config), None) or HeldShard(vllm_config)
        return held.model(vllm_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        from weighthost.integrations._vllm.worker import refuse

        refuse(self._options, "load_weights")
