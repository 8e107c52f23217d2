"""The optional HTTP port. It runs on the daemon's own loop, so an answer shows that to be alive."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus

from weighthost.errors import WeightHostError
from weighthostd.api import queries
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.lifecycle.preloads import unready

# A scraper and a kubelet need a few. More would only take descriptors from the clients.
MAX_CONNECTIONS = 32


@contextlib.asynccontextmanager
async def serving(daemon: Daemon) -> AsyncIterator[None]:
    if daemon.settings.metrics is None:
        yield
        return
    connections: dict[asyncio.StreamWriter, None] = {}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest gives way, so that silent connections cannot make a probe fail.
        if len(connections) >= MAX_CONNECTIONS:
            oldest = next(iter(connections))
            del connections[oldest]
            oldest.transport.abort()
        connections[writer] = None
        try:
            async with asyncio.timeout(5):
                writer.write(_response(await reader.readuntil(b"\r\n\r\n"), daemon))
                writer.close()
                await writer.wait_closed()
        except (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            connections.pop(writer, None)

    host, port = daemon.settings.metrics
    try:
        server = await asyncio.start_server(answer, host or None, port, limit=8192)
    except OSError as error:
        raise WeightHostError(f"cannot serve metrics at {host}:{port}: {error}") from None
    try:
        yield
    finally:
        server.close()


def _page(method: str, path: str, daemon: Daemon) -> tuple[HTTPStatus, str]:
    if method not in ("GET", "HEAD"):
        return HTTPStatus.METHOD_NOT_ALLOWED, "use GET\n"
    if path == "/metrics":
        return HTTPStatus.OK, queries.exposition(daemon, lambda _: True)
    if path == "/healthz":
        return HTTPStatus.OK, "alive\n"
    if path != "/readyz":
        return HTTPStatus.NOT_FOUND, "try /metrics, /healthz, /readyz\n"
    # Without the reasons, which hold paths: anybody may be asking.
    if names := unready(daemon):
        return HTTPStatus.SERVICE_UNAVAILABLE, f"not ready: {', '.join(names)}\n"
    return HTTPStatus.OK, "ready\n"


def _response(request: bytes, daemon: Daemon) -> bytes:
    method, _, rest = request.decode("latin-1").partition(" ")
    status, text = _page(method, rest.partition(" ")[0].partition("?")[0], daemon)
    body = text.encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (b"" if method == "HEAD" else body)
