"""torchao: processes that quantise the same weights share the result."""

from typing import Any

from weighthost._share import loads
from weighthost.integrations._adapters import rewriting, wrap


def _adapt(module: Any) -> None:
    wrap(module, "quantize_", rewriting)


def _adapt_settings(module: Any) -> None:
    """Quantising tunes Inductor and, before torchao 0.18, turns TF32 on for the whole process."""
    setter = module.recommended_inductor_config_setter
    module.recommended_inductor_config_setter = loads.side_effect("torchao's settings", setter)


LOADING = (("torchao.quantization.utils", _adapt_settings),)
ADAPTERS = (*LOADING, ("torchao.quantization", _adapt), ("torchao", _adapt))
