"""The libraries' releases, and the patches that hand their loading steps to us."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from weighthost._common.patches import Adapter, Library, Wrapper
from weighthost._share import loads
from weighthost._share.options import is_busy
from weighthost.integrations._huggingface import diffusers, transformers
from weighthost.integrations._huggingface.steps import Perform

TRANSFORMERS = Library("transformers", "4.57", "5.27")
DIFFUSERS = Library("diffusers", "0.35", "0.44")
PEFT = Library("peft", "0.18", "0.22")
TORCHAO = Library("torchao", "0.15", "0.18")


def library_of(cls: type) -> str | None:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    known = "sentence_transformers", "diffusers", "transformers"
    return next((library for library in known if library in packages), None)


def loading_adapters(perform: Perform) -> tuple[Adapter, ...]:
    """The adapters with which each library's loading step goes to `perform`."""
    of_transformers: dict[str, Wrapper] = {
        "PreTrainedModel._load_pretrained_model": functools.partial(transformers.load, perform),
        "caching_allocator_warmup": _unless_sharing,
    }
    of_diffusers: dict[str, Wrapper] = {
        "ModelMixin._load_pretrained_model": functools.partial(diffusers.load, perform),
        "_caching_allocator_warmup": _unless_sharing,
    }
    return (
        Adapter(TRANSFORMERS, "transformers.modeling_utils", of_transformers),
        Adapter(DIFFUSERS, "diffusers.models.modeling_utils", of_diffusers),
        _TUNING,
    )


def _unless_sharing(warm_up: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """A loader's warm-up reserves a whole model's memory in one block."""
    if not is_busy():
        warm_up(*args, **kwargs)


def _tune() -> None:
    """Quantising tunes Inductor and, before torchao 0.18, turns TF32 on for the whole process."""
    inspect.unwrap(importlib.import_module(_TUNING.module).recommended_inductor_config_setter)()


_tune_noted = loads.side_effect("torchao's settings", _tune)
_TUNING = Adapter(
    TORCHAO,
    "torchao.quantization.utils",
    {"recommended_inductor_config_setter": lambda original: _tune_noted()},
)
