"""Finding and opening a model's files on the client's side, so that the daemon opens no path."""

from weighthost._source.opened import Source

__all__ = ["Source"]
