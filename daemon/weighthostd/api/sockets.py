"""Taking the daemon's address: the lock, then both sockets."""

import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Iterator

from weighthost._transport.address import Address
from weighthost.errors import WeightHostError

# The kernel lowers this to net.core.somaxconn.
_BACKLOG = 4096


@contextlib.contextmanager
def listening(address: Address, mode: int) -> Iterator[tuple[socket.socket, socket.socket]]:
    with contextlib.ExitStack() as owned:
        try:
            os.makedirs(os.path.dirname(address.path), mode=0o755, exist_ok=True)
            # The lock comes first, so that a live daemon's sockets are never removed.
            owned.enter_context(_locked(address))
            paths = address.path, address.plain
            for path in paths:
                _remove_socket(path)
                owned.callback(_remove_socket, path)
            previous = os.umask(0o777 & ~mode)
            try:
                router, plain = (owned.enter_context(_listen(path)) for path in paths)
            finally:
                os.umask(previous)
        except OSError as error:
            raise WeightHostError(
                f"cannot listen at {address.path}: {error.strerror}; choose a path that this "
                "user can write with --socket or WEIGHTHOST_SOCKET"
            ) from None
        yield router, plain


@contextlib.contextmanager
def _listen(path: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as sock:
        sock.bind(path)
        sock.listen(_BACKLOG)
        sock.setblocking(False)
        yield sock


def set_mode(address: Address, mode: int) -> None:
    for path in (address.path, address.plain):
        os.chmod(path, mode)


@contextlib.contextmanager
def _locked(address: Address) -> Iterator[None]:
    # The file is never removed: two daemons could then lock two files of the same name.
    lock = os.open(address.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = os.read(lock, 20).decode(errors="replace").strip() or "unknown"
            raise WeightHostError(
                f"another weighthostd (pid {pid}) is already serving {address.path}; stop it, or "
                "give this one another --socket"
            ) from None
        with contextlib.suppress(OSError):  # A full disk must not keep it from serving.
            os.ftruncate(lock, 0)
            os.write(lock, b"%d\n" % os.getpid())
        yield
    finally:
        os.close(lock)


def _remove_socket(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise WeightHostError(f"{path} exists and is not a socket; choose another --socket")
        os.unlink(path)
