"""Giving every rank's daemon one version, over a torch.distributed process group.

The steps of a copy are those of `_publish.transfer`. `_broadcast` takes each step on all ranks at
once, so that it fails on all or on none, and `_ranks` moves the bytes from one rank to the next.
"""

from weighthost.integrations.distributed._broadcast import Broadcast, broadcast

__all__ = ["Broadcast", "broadcast"]
