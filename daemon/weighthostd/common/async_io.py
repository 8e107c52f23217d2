"""Reading non-blocking sockets from coroutines, and ending tasks."""

import asyncio
import contextlib
import socket
from collections.abc import Iterable
from typing import Any, TypeVar

from weighthost._transport.channel import Channel

T = TypeVar("T")


async def readable(fd: int) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(fd)


async def receive(channel: Channel[T]) -> tuple[T, list[int]]:
    """`channel.receive()` for a non-blocking socket."""
    while True:
        with contextlib.suppress(BlockingIOError):
            return channel.receive()
        await readable(channel.socket.fileno())


async def accept(listener: socket.socket) -> socket.socket:
    """asyncio's `sock_accept` raises in the loop if a peer connects just as it is cancelled."""
    while True:
        with contextlib.suppress(BlockingIOError):
            sock, _ = listener.accept()
            sock.setblocking(False)
            return sock
        await readable(listener.fileno())


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    tasks = list(tasks)
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
