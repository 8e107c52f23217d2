"""The program that holds the daemon's ZeroMQ ROUTER, and passes its messages on.

libzmq aborts a process that has no file descriptor left for a new peer, and limits the size of a
frame but not their number. So it runs here, where its end costs only the requests under way.
This program imports nothing of weighthost's, so that it starts quickly and stays small.

Both ways are streams of msgpack. Replies come on the standard input, whose end ends the program.
A nil from the daemon is a ping, and a nil to the daemon only shows that this program is running.
"""

import contextlib
import os
import resource
import select
import socket
import struct
import sys

import msgpack
import zmq

# For each peer. These bound the memory that one who floods, or never reads, can take.
_QUEUED_REQUESTS, _QUEUED_REPLIES = 16, 128

# For all peers together. The largest manifest takes a twentieth of this.
_MAX_MEMORY_BYTES = 1 << 30

# New peers are refused beyond this share of the limit of open files, before libzmq gets there.
_USABLE_SHARE = 0.75


def main(listener: int, daemon: socket.socket, max_request_bytes: int) -> None:
    router = zmq.Context().socket(zmq.ROUTER)
    router.linger = 0
    router.maxmsgsize = max_request_bytes
    router.rcvhwm, router.sndhwm = _QUEUED_REQUESTS, _QUEUED_REPLIES
    accepted = router.get_monitor_socket(zmq.EVENT_ACCEPTED)
    router.set(zmq.USE_FD, listener)
    router.bind("ipc://unused")  # With USE_FD, only the kind of address counts.
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    daemon.sendall(msgpack.packb(None))  # Ready.

    stdin, replies = sys.stdin.fileno(), msgpack.Unpacker(max_buffer_size=_MAX_MEMORY_BYTES)
    poller = zmq.Poller()
    for source in (stdin, accepted, router):
        poller.register(source, zmq.POLLIN)
    # The daemon stops reading while its replies wait, so a send to it must never block.
    link = select.poll()
    link.register(stdin, select.POLLIN)
    link.register(daemon, select.POLLOUT)
    while True:
        ready = dict(poller.poll())
        usable = dict(link.poll())
        has_room = daemon.fileno() in usable
        if stdin in usable:
            data = os.read(stdin, 256 << 10)
            if not data:
                raise EOFError
            replies.feed(data)
            for reply in replies:
                if reply:
                    _send_reply(router, *reply)
                elif has_room:
                    daemon.sendall(msgpack.packb(None))
        if has_room and accepted in ready:
            _, fd = struct.unpack("=HI", accepted.recv_multipart()[0])
            _screen(fd, daemon)
        if has_room and router in ready:
            _pass_on(router.recv_multipart(copy=False), daemon, max_request_bytes)


def _screen(fd: int, daemon: socket.socket) -> None:
    """Shut a new peer out if there are too many, and let the daemon judge another user's."""
    # The peer may have gone. Its number is then free, or another peer's, who is screened twice.
    with (
        contextlib.suppress(OSError),
        socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM) as peer,
    ):
        _, uid, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if fd > _USABLE_SHARE * resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            peer.shutdown(socket.SHUT_RDWR)
        elif uid != os.geteuid():
            socket.send_fds(daemon, [msgpack.packb(None)], [peer.fileno()])


def _pass_on(frames: list[zmq.Frame], daemon: socket.socket, max_request_bytes: int) -> None:
    """Send the daemon the sender's uid, the way back to it, and the request."""
    try:
        # The kernel's word on the peer, as `localhost:uid:gid:pid`.
        uid = int(str(frames[-1].get("Peer-Address")).split(":")[-3])
        fd = frames[-1].get(zmq.SRCFD)
    except zmq.ZMQError:
        return  # libzmq knows neither for a peer that speaks ZMTP 1 or 2.
    route, *envelope, body = (frame.bytes for frame in frames)
    # A REQ puts an empty frame before its request, and may put a number before that.
    is_sound = not envelope or (len(envelope) <= 2 and envelope[-1] == b"")
    if is_sound and sum(map(len, envelope)) + len(body) <= max_request_bytes:
        daemon.sendall(msgpack.packb((uid, (fd, route, envelope), body)))
    else:
        daemon.sendall(msgpack.packb((uid, (fd, route, []), None)))


def _send_reply(
    router: zmq.Socket[bytes], way_back: tuple[int, bytes, list[bytes]], reply: bytes, last: bool
) -> None:
    fd, route, envelope = way_back
    # A REQ takes one reply only. And Progress must not fill a suspended client's queue, since the
    # answer would then be dropped.
    if last or (not envelope and _is_reading(fd)):
        for frame in (route, *envelope):
            router.send(frame, zmq.SNDMORE)
        router.send(reply)


def _is_reading(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLOUT)
    return bool(poller.poll(0))


if __name__ == "__main__":
    listener_fd, daemon_fd, limit = map(int, sys.argv[1:])
    try:
        main(listener_fd, socket.socket(fileno=daemon_fd), limit)
    except (EOFError, ConnectionError):
        os._exit(0)  # The daemon has gone, so nothing needs libzmq's orderly end.
    except MemoryError:
        sys.exit("the ZeroMQ router is out of memory: a peer sends too much, or reads too little")
