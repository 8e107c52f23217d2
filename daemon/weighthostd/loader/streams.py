"""The loader's end of a streamed source: each read asks the client for a range."""

import contextlib
import dataclasses
import functools
import os
import shutil
import socket
import struct
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from weighthost._common import render
from weighthost._protocol.messages import Load, Origin
from weighthost._segments.base import FILL_BYTES
from weighthost._segments.copier import STREAM_THREADS
from weighthost._segments.memfd import memfd_of, write_all
from weighthost._segments.spans import Bytes, Span
from weighthost._source.streams import CONFIRM, MAX_REASON_BYTES, REQUEST, WRITTEN
from weighthost.errors import SourceError
from weighthostd.loader.contents import Storage

# A smaller read takes no less time, so it fetches a whole block, which its neighbours will want.
_BLOCK_BYTES = 64 << 10
_CACHED_BLOCKS = 512

# Longer than a client tries again for. A stopped client must not keep its load's room for ever.
_SILENCE = struct.pack("ll", 300, 0)

Report = Callable[[int, int], None]


def spans_of(request: Load, fds: Sequence[int], report: Report) -> list[Span]:
    """A span for each of the request's files. `report` hears of copies to the disk."""
    spans: list[Span] = []
    for origin, own in _origins(request, fds):
        if not origin.sizes:
            spans += (Span(fd, 0, os.fstat(fd).st_size) for fd in own)
        elif len(origin.sizes) != len(own) or min(origin.sizes) < 0:
            raise SourceError(f"{render.plain(origin.path)} needs one size for each of its files")
        else:
            stream = _Stream(own[0], origin.sizes, report)
            spans += (_Streamed(-1, 0, size, stream, i) for i, size in enumerate(origin.sizes))
    return spans


def confirm(request: Load, fds: Sequence[int]) -> None:
    """After the last read. A folder may have changed in files that had been read by then."""
    for origin, own in _origins(request, fds):
        if origin.sizes:
            _ask(own[0], CONFIRM, memoryview(bytearray(1)))


def _origins(request: Load, fds: Sequence[int]) -> list[tuple[Origin, Sequence[int]]]:
    if request.weights is None:
        return [(request.source, fds)]
    count = request.source.count
    return [(request.source, fds[:count]), (request.weights, fds[count:])]


def _ask(
    fd: int, request: tuple[int, int, int, int], buffer: memoryview, memfd: int | None = None
) -> None:
    """Have the client fill `buffer`, which lies in `memfd` if that is given."""
    ours, theirs = socket.socketpair()
    with ours, socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
        # Not `settimeout`, with which each piece would come back to the interpreter.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _SILENCE)
        with contextlib.suppress(ConnectionError, BlockingIOError):
            with theirs:
                fds = [theirs.fileno()] if memfd is None else [theirs.fileno(), memfd]
                socket.send_fds(control, [REQUEST.pack(*request)], fds)
            if memfd is None:
                while buffer and (count := ours.recv_into(buffer, 0, socket.MSG_WAITALL)):
                    buffer = buffer[count:]
            elif WRITTEN in iter(functools.partial(ours.recv, 1), b""):
                return
        if buffer:
            reason = b""
            with contextlib.suppress(OSError):  # Only a peek, as other threads fail too.
                reason = control.recv(MAX_REASON_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            said = render.plain(reason.decode(errors="replace"))
            raise SourceError(said or "the process that fetches it has stopped; load it again")


def joined(storages: Mapping[Storage, int]) -> list[tuple[int, Bytes]]:
    """What to copy into a segment that has these storages at these offsets.

    Neighbours in both a stream and the segment are joined, for fewer and larger requests.
    """
    runs: list[tuple[int, Bytes]] = []
    for storage, offset in storages.items():
        start, before = runs[-1] if runs else (0, None)
        if isinstance(before, _Streamed) and start + before.size == offset:
            both = dataclasses.replace(before, size=before.size + storage.size)
            if both.part(before.size, storage.size) == storage.span:
                runs[-1] = start, both
                continue
        if storage.size:
            runs.append((offset, storage.span))
    return runs


class _Stream:
    def __init__(self, fd: int, sizes: Sequence[int], report: Report) -> None:
        self._fd, self._sizes, self._report = fd, sizes, report
        self._block = functools.lru_cache(_CACHED_BLOCKS)(self._fetch_block)
        self._copies: dict[int, Span] = {}

    def read(self, index: int, offset: int, buffer: memoryview) -> None:
        if index in self._copies:
            self._copies[index].part(offset, len(buffer)).read_into(buffer)
        elif len(buffer) >= _BLOCK_BYTES:
            self._fetch(index, offset, buffer)
        else:
            while buffer:
                number, at = divmod(offset, _BLOCK_BYTES)
                piece = self._block(index, number)[at : at + len(buffer)]
                buffer[: len(piece)] = piece
                offset, buffer = offset + len(piece), buffer[len(piece) :]

    def _fetch_block(self, index: int, number: int) -> memoryview:
        offset = number * _BLOCK_BYTES
        block = memoryview(bytearray(min(_BLOCK_BYTES, self._sizes[index] - offset)))
        self._fetch(index, offset, block)
        return block

    def _fetch(self, index: int, offset: int, buffer: memoryview) -> None:
        memfd, at = memfd_of(buffer) or (None, 0)
        _ask(self._fd, (index, offset, len(buffer), at), buffer, memfd)

    def copy(self, index: int) -> Span:
        """In a file without a name, which lasts as long as the loader does."""
        if index in self._copies:
            return self._copies[index]
        size, directory = self._sizes[index], tempfile.gettempdir()
        free = shutil.disk_usage(directory).free
        if size > free:
            raise SourceError(
                f"its {render.size(size)} have to pass through {directory}, which has "
                f"{render.size(free)} free; give the daemon a larger TMPDIR, or store the weights "
                "as safetensors"
            )
        with tempfile.TemporaryFile() as file, ThreadPoolExecutor(STREAM_THREADS) as pool:

            def copy_piece(offset: int) -> int:
                piece = memoryview(bytearray(min(FILL_BYTES, size - offset)))
                self._fetch(index, offset, piece)
                write_all(file.fileno(), piece, offset)
                return offset + len(piece)

            for done in pool.map(copy_piece, range(0, size, FILL_BYTES)):
                self._report(done, size)
            self._copies[index] = Span(os.dup(file.fileno()), 0, size)
        return self._copies[index]


@dataclasses.dataclass(frozen=True)
class _Streamed(Span):
    stream: _Stream
    index: int

    def part(self, offset: int, size: int) -> Span:
        return _Streamed(-1, super().part(offset, size).offset, size, self.stream, self.index)

    def read_into(self, buffer: memoryview) -> None:
        self.stream.read(self.index, self.offset, buffer.cast("B")[: self.size])

    def on_disk(self) -> Span:
        return self.stream.copy(self.index).part(self.offset, self.size)
