"""The jobs that write a replica's parts to files, and make parts of those files again."""

import contextlib
import os
from collections.abc import Sequence

from weighthost._protocol import messages
from weighthost._segments import hashing
from weighthost._segments.base import WritableSegment
from weighthost._segments.copier import BUFFER_BYTES, Copier
from weighthost._segments.memfd import HugeMemfd, libc, write_all
from weighthost._segments.spans import Bytes, Span, pieces, read
from weighthost._segments.vmm import Vmm
from weighthost.errors import SourceError, WeightHostError
from weighthostd.core import jobs
from weighthostd.loader.daemon_channel import DaemonChannel
from weighthostd.loader.digests import NICENESS, readable
from weighthostd.loader.placement import find_gpu, start_context

# A package's library has holes where its weights were, which take no memory.
_HOLE_BYTES = 64 << 10

# SYNC_FILE_RANGE_WAIT_BEFORE and SYNC_FILE_RANGE_WRITE
_AWAIT_WRITING, _START_WRITING = 1, 2


def save(daemon: DaemonChannel, job: jobs.Save, fds: Sequence[int]) -> None:
    os.nice(NICENESS)
    with readable(job.gpu_uuid, messages.Lent(None, job.parts), fds) as sources:
        try:
            for part, source in zip(job.parts, sources, strict=True):
                _write(os.path.join(job.folder, part.id.hex()), source)
        except OSError as error:
            raise WeightHostError(f"cannot write to {job.folder}: {error.strerror}") from None
        daemon.send(jobs.Done(tuple(hashing.digests(sources))))


def _write(path: str, source: Bytes) -> None:
    buffer = memoryview(bytearray(BUFFER_BYTES))
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    # A wait takes a disk's error away from its own open file, and `fsync` must still get that.
    with open(fd, "wb"), open(path, "rb") as again:
        for offset, piece in pieces(source, BUFFER_BYTES):
            piece.read_into(buffer[: piece.size])
            write_all(fd, buffer[: piece.size], offset)
            _keep_pace(again.fileno(), offset)
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # Nobody is about to read it.


def _keep_pace(fd: int, offset: int) -> None:
    """Wait for the disk up to `offset`, and start it on the rest.

    With gigabytes in the disk's queue, the daemon would wait for each record that it writes.
    """
    libc.sync_file_range(fd, offset, 0, _START_WRITING)
    if offset:  # A length of 0 stands for all.
        libc.sync_file_range(fd, 0, offset, _AWAIT_WRITING)


def restore(daemon: DaemonChannel, job: jobs.Restore) -> None:
    """`Done` carries the new parts. The process has to exit to free the rest."""
    files = _checked_files(job)
    on_gpu = sum(part.size for part in job.parts if part.kind == "vmm")
    gpu = find_gpu(job.gpu_uuid) if job.gpu_uuid and on_gpu else None
    start_context(gpu)
    host = HugeMemfd()
    host.check_room(job.name, sum(part.size for part in job.parts if part.kind == "memfd"))
    device = Vmm(gpu) if gpu else host
    made: list[WritableSegment] = []
    copies: list[tuple[WritableSegment, int, Bytes]] = []
    with device.explaining_no_room(job.name, on_gpu), Copier() as copier:
        for part, file in zip(job.parts, files, strict=True):
            if part.kind == "file":
                made.append(host.create_file(part.size))
                for offset, piece in pieces(file, _HOLE_BYTES):
                    if read(piece).count(0) < piece.size:
                        copies.append((made[-1], offset, piece))
            else:
                made.append((device if part.kind == "vmm" else host).create(part.size))
                copies.append((made[-1], 0, file))
        copier.copy(copies)
    daemon.send(jobs.Done(), [each.export().fd for each in made])


def _checked_files(job: jobs.Restore) -> list[Span]:
    with contextlib.suppress(FileNotFoundError, SourceError):
        files = [
            Span(os.open(os.path.join(job.folder, part.id.hex()), os.O_RDONLY), 0, part.size)
            for part in job.parts
        ]
        if tuple(hashing.digests(files)) == job.digests:
            return files
    raise SourceError(f"its files in {job.folder} are damaged or gone")
