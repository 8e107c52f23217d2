"""The messages between a command and its parent, which run the same Python and the same code."""

import _socket
import marshal
import os
from typing import Any

Socket = _socket.socket

MAX_PARENTS = 8  # Of one user and daemon. Each holds some hundred MiB.
MAX_DESCRIPTORS = 250  # Linux passes at most 253 in one message.
MAX_BYTES = 100_000  # Of the arguments and variables. A message may have twice as many.


def new_socket() -> Socket:
    return Socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def peer(connection: Socket) -> int:
    """The process at the other end. Abstract sockets have no owner, so both ends must ask."""
    found = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, uid, _ = memoryview(found).cast("I")
    if uid != os.geteuid():
        raise PermissionError(f"process {pid} is another user's")
    return pid


def connect(address: str, seconds: float) -> Socket:
    connection = new_socket()
    try:
        connection.settimeout(seconds)
        connection.connect(address)
        peer(connection)
    except OSError:
        connection.close()
        raise
    return connection


def send(connection: Socket, message: Any, fds: tuple[int, ...] = ()) -> None:
    numbers = memoryview(bytearray(4 * len(fds))).cast("i")
    for index, fd in enumerate(fds):
        numbers[index] = fd
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if fds else []
    connection.sendmsg([marshal.dumps(message)], rights, _socket.MSG_NOSIGNAL)


def receive(connection: Socket) -> tuple[Any, list[int]]:
    data, control, _, _ = connection.recvmsg(1 << 20, _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS))
    if not data:
        raise ConnectionResetError
    fds = [fd for _, _, numbers in control for fd in memoryview(numbers).cast("i")]
    return marshal.loads(data), fds
