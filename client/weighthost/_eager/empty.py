"""Building a module whose parameters take no memory, and whose buffers are real."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from weighthost._common.torch import torch
from weighthost._eager.tensors import dressed_as, is_wrapper


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules that this thread builds inside the block get their parameters on the meta device.

    >>> with weighthost.empty_parameters():
    ...     net = Net()
    >>> net = weighthost.attach("net").bind(net)

    Unlike `torch.device("meta")`, the block lets the constructor compute its buffers, which is the
    only source for the buffers that no checkpoint holds.
    """
    from torch.utils.weak import WeakIdKeyDictionary

    thread = threading.get_ident()
    # A parameter that is given to two modules stays one.
    replaced = WeakIdKeyDictionary()

    def to_meta(_: object, __: str, real: Any) -> Any:
        if threading.get_ident() != thread or real.is_meta or torch.nn.parameter.is_lazy(real):
            return None
        if is_wrapper(real):
            empty: torch.Tensor = torch.nn.Parameter(real.to("meta"), real.requires_grad)
        else:  # A subclass's own `to` may quantise, or drop its attributes.
            data = torch.empty_like(real.as_subclass(torch.Tensor), device="meta")
            empty = dressed_as(real, data, requires_grad=real.requires_grad)
        return replaced.setdefault(real, empty)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
