"""Moved to `_weights.awake`."""

from weighthost._weights.awake import stay_awake

__all__ = ["stay_awake"]
