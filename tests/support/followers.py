"""A small model whose answers say which version gave them, and what is known of its followers."""

from processes import eventually
from unedited_server import Twice as Twice


def values(tensor):
    return set(tensor.flatten().tolist())


def behind(daemon):
    return [c.behind for each in daemon.client.list() for c in each.clients if c.behind]


def shows_as_behind(daemon, reason):
    """Wait until `weightctl ps` gives this reason."""
    eventually(lambda: reason in daemon.ctl("ps", "--json").stdout)
