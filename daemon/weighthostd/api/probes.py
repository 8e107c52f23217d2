"""The optional HTTP port. It runs on the daemon's own loop, so an answer shows that to be alive."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

from weighthost.errors import WeightHostError

# A scraper and a kubelet need a few. More would only take descriptors from the clients.
MAX_CONNECTIONS = 32
_REQUEST_BYTES, _REQUEST_SECONDS = 8192, 5.0

Pages = dict[str, Callable[[], tuple[HTTPStatus, str]]]


@contextlib.asynccontextmanager
async def serving(endpoint: tuple[str, int] | None, pages: Pages) -> AsyncIterator[None]:
    if endpoint is None:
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
            async with asyncio.timeout(_REQUEST_SECONDS):
                writer.write(_response(await reader.readuntil(b"\r\n\r\n"), pages))
                writer.close()
                await writer.wait_closed()
        except (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            connections.pop(writer, None)

    host, port = endpoint
    try:
        server = await asyncio.start_server(answer, host or None, port, limit=_REQUEST_BYTES)
    except OSError as error:
        raise WeightHostError(f"cannot serve metrics at {host}:{port}: {error}") from None
    try:
        yield
    finally:
        server.close()


def _response(request: bytes, pages: Pages) -> bytes:
    method, _, rest = request.decode("latin-1").partition(" ")
    page = pages.get(rest.partition(" ")[0].partition("?")[0])
    status, text = HTTPStatus.NOT_FOUND, f"try {', '.join(pages)}\n"
    if method not in ("GET", "HEAD"):
        status = HTTPStatus.METHOD_NOT_ALLOWED
    elif page:
        status, text = page()
    body = text.encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (b"" if method == "HEAD" else body)
