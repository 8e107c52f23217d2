"""Giving the memory of freed tensors back, so that other processes can have it."""

import ctypes
import sys

from weighthost._common.torch import torch

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def trim() -> None:
    """glibc keeps freed blocks of up to 32 MiB for later, and torch keeps all of a GPU's."""
    if "torch" in sys.modules:  # A loader stays warm only without torch.
        torch.cuda.empty_cache()
    if _trim:
        _trim(0)
