"""The daemon's limit of file descriptors. A client costs two, and a GiB of weights one."""

import contextlib
import resource


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def spare() -> int:
    """What clients may not take, so that the daemon can still start a loader and write records."""
    return min(128, limit() // 4)


def most_clients() -> int:
    return (limit() - spare()) // 2


def raise_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
