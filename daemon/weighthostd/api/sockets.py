"""Taking the daemon's address: the lock, then both sockets."""

import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Iterator

from weighthost._transport.address import Address
from weighthost.errors import WeightHostError


@contextlib.contextmanager
def listening(address: Address, mode: int) -> Iterator[tuple[socket.socket, socket.socket]]:
    with contextlib.ExitStack() as owned:
        try:
            os.makedirs(os.path.dirname(address.path), mode=0o755, exist_ok=True)
            # The lock comes first, so that a live daemon's sockets are never removed.
            # Its file is never removed: two daemons could then lock two files of the same name.
            lock = os.open(address.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            owned.callback(os.close, lock)
            _take(lock, address)
            router, plain = _listen(address.path, mode, owned), _listen(address.plain, mode, owned)
        except OSError as error:
            raise WeightHostError(
                f"cannot listen at {address.path}: {error.strerror}; choose a path that this "
                "user can write with --socket or WEIGHTHOST_SOCKET"
            ) from None
        yield router, plain


def _listen(path: str, mode: int, owned: contextlib.ExitStack) -> socket.socket:
    _remove_socket(path)
    owned.callback(_remove_socket, path)
    sock = owned.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    previous = os.umask(0o777 & ~mode)
    try:
        sock.bind(path)
    finally:
        os.umask(previous)
    sock.listen(4096)  # The kernel lowers this to net.core.somaxconn.
    sock.setblocking(False)
    return sock


def set_mode(address: Address, mode: int) -> None:
    for path in (address.path, address.plain):
        os.chmod(path, mode)


def _take(lock: int, address: Address) -> None:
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


def _remove_socket(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise WeightHostError(f"{path} exists and is not a socket; choose another --socket")
        os.unlink(path)
