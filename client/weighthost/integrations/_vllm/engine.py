"""The engine's core, which alone knows when no step is running on any rank.

vLLM has no hook there. So `ADAPTER` wraps one method of `EngineCore`, and that changes only the
engines with our load format. Relies on `_initialize_kv_caches` running after the workers have
loaded, and before the core chooses its `step_fn`.
"""

import functools
from collections.abc import Callable
from typing import Any

from weighthost._common.patches import Adapter, Library, patch
from weighthost._protocol.messages import Failure
from weighthost.integrations._vllm import LOAD_FORMAT
from weighthost.integrations._vllm.options import Options

# 0.32 is the first release that takes shared weights off an engine's budget.
VLLM = Library("vllm", oldest="0.32", newest="0.36")


def _initialize(original: Callable[..., Any], core: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(core, *args, **kwargs)
    if core.vllm_config.load_config.load_format == LOAD_FORMAT:
        _connect(core)
    return result


def _connect(core: Any) -> None:
    from weighthost.integrations._vllm import worker
    from weighthost.integrations._vllm.following import Following

    options, executor = Options.of(core.vllm_config.load_config), core.model_executor
    source = executor.collective_rpc(worker.adapt)[0]
    following = Following(core, options, source) if options.follow else None

    def guarded(
        rpc: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None, **more: Any
    ) -> Any:
        if more:  # A step, whose replies vLLM reads in a way of its own.
            return rpc(method, timeout, args, kwargs, **more)
        results = rpc(functools.partial(worker.call, method), timeout, args, kwargs)
        for result in results:
            if isinstance(result, Failure):
                raise result.error()
        if following and method in ("sleep", "wake_up"):
            getattr(following, method)(*args, **kwargs or {})
        return results

    patch(executor, "collective_rpc", guarded)


ADAPTER = Adapter(VLLM, "vllm.v1.engine.core", {"EngineCore._initialize_kv_caches": _initialize})
