"""Giving the memory of freed tensors back, so that other processes can have it."""

import ctypes

from weighthost._common.torch import torch

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def trim() -> None:
    """glibc keeps freed blocks of up to 32 MiB for later, and torch keeps all of a GPU's."""
    torch.cuda.empty_cache()
    if _trim:
        _trim(0)
