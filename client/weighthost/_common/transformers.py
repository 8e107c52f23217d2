"""Asking transformers what a checkpoint means for a model.

transformers renames, ties, fuses and converts tensors as it loads them. To learn how, we let it
load tensors that it neither copies nor casts, and look where each one ends up. `bind` asks in the
client, and the daemon's loader asks for `--dtype` and `--weights`.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from weighthost._common import torch_private
from weighthost._common.patches import patch
from weighthost._common.torch import torch

# The step of transformers 5 that allocates every tensor that the checkpoint did not give.
LAST_STEP = "_finalize_model_loading"


class Translation(NamedTuple):
    """A loaded model's tensors, by the model's names."""

    # The state dict, without the tensors that the checkpoint lacks.
    saved: dict[str, torch.Tensor]
    # The checkpoint's key for each of those that transformers has only renamed or tied.
    keys: dict[str, str]
    # The buffers that are not saved, since the model computes them.
    computed: dict[str, torch.Tensor]
    # The checkpoint's keys that transformers neither uses nor knows as harmless.
    unexpected: list[str]

    @property
    def converted(self) -> dict[str, torch.Tensor]:
        """The tensors that transformers has made from the checkpoint's."""
        return {name: each for name, each in self.saved.items() if name not in self.keys}


# Gives None if the checkpoint does not load into the model's class.
Translator = Callable[[Mapping[str, "torch.Tensor"]], Translation | None]


def translate(
    cls: Any, config: Any, checkpoint: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> Translation:
    """What `cls.from_pretrained` makes of the checkpoint."""
    model, report = _load(cls, config, _staying(checkpoint), dtype)
    known = {form_of(tensor): key for key, tensor in checkpoint.items()}
    state = model.state_dict()
    keys = {name: known[form_of(each)] for name, each in state.items() if form_of(each) in known}
    missing = set(report["missing_keys"]) - keys.keys()
    buffers = model.named_buffers(remove_duplicate=False)
    return Translation(
        saved={name: tensor for name, tensor in state.items() if name not in missing},
        keys=keys,
        computed={name: tensor for name, tensor in buffers if name not in state},
        unexpected=sorted(report["unexpected_keys"]),
    )


def translator_for(module: torch.nn.Module) -> Translator | None:
    """`translate` for a model like `module`, if that is one of transformers'."""
    if not any(base.__module__ == "transformers.modeling_utils" for base in type(module).__mro__):
        return None
    # The module's binding keeps the result for later versions, and must not keep the module.
    reference: weakref.ref[Any] = weakref.ref(module)

    def translate_like(checkpoint: Mapping[str, torch.Tensor]) -> Translation | None:
        if (model := reference()) is None:
            return None
        try:
            return translate(type(model), copy.deepcopy(model.config), checkpoint, model.dtype)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError):
            return None  # The class needs further arguments, or shapes differ.

    return translate_like


def wanted_dtypes(
    cls: Any, config: Any, checkpoint: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> dict[str, torch.dtype]:
    """By key, the dtype to which transformers 5 casts each tensor that it takes.

    The tensors may be on the meta device. Nothing is allocated.
    """

    class EnoughError(Exception):
        pass

    def stop(*args: object, **kwargs: object) -> None:
        raise EnoughError

    given = _staying(checkpoint)
    with patch(cls, LAST_STEP, stop), contextlib.suppress(EnoughError):
        _load(cls, config, given, dtype)
    return {key: tensor.wanted for key, tensor in given.items() if tensor.wanted}


def form_of(tensor: torch.Tensor) -> object:
    """What is equal for two tensors if they are the same view of the same memory."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _load(cls: Any, config: Any, given: dict[str, Any], dtype: torch.dtype) -> Any:
    # Under another default device, transformers would reserve room there for all the weights.
    with torch.device("cpu"):
        return cls.from_pretrained(
            None, config=config, state_dict=given, dtype=dtype, output_loading_info=True
        )


def _staying(checkpoint: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    class Staying(torch.Tensor):
        """A tensor that stays as it is, and notes in `wanted` which dtype was asked for.

        Relies on transformers taking each tensor with `tensor[...].to(device=, dtype=)`.
        """

        __torch_function__ = torch_private.plain_torch_function()
        wanted = None

        def __getitem__(self, index: Any) -> Any:
            return self if index is Ellipsis else super().__getitem__(index)

        def to(self, device: object = None, dtype: Any = None) -> Any:  # type: ignore[override]
            self.wanted = dtype
            return self.as_subclass(torch.Tensor)

    return {key: tensor.as_subclass(Staying) for key, tensor in checkpoint.items()}
