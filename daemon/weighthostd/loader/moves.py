"""Parking segments and unparking them, in a loader that keeps their host copies pinned."""

import collections
import contextlib
import os
from collections.abc import Callable, Sequence

from weighthost._protocol import messages
from weighthost._segments.base import Handle, WritableSegment
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm
from weighthost._transport.channel import close_all
from weighthostd.core import jobs
from weighthostd.core.warm_jobs import Exchange, Parked
from weighthostd.loader.copies import parking
from weighthostd.loader.copies.copying import Copier
from weighthostd.loader.copies.host_copy import HostCopy
from weighthostd.loader.daemon_channel import DaemonChannel
from weighthostd.loader.placement import find_gpu, start_context

# By part id, until the daemon says that it has freed the memfd.
_pinned: dict[bytes, HostCopy] = {}


def exchange(daemon: DaemonChannel, job: Exchange, fds: Sequence[int]) -> None:
    """Closes `fds`. After an error, the process has to exit to free the rest."""

    def hand_over(index: int, fd: int) -> None:
        daemon.ask(Parked(index), messages.Reserved, [fd])
        os.close(fd)

    for id in job.unpin:
        if copy := _pinned.pop(id, None):
            copy.close()
    unparked = _copy(daemon, job, fds, hand_over) if fds else []
    daemon.send(jobs.Done(), unparked)
    close_all(unparked)


def move(daemon: DaemonChannel, job: jobs.Move, fds: Sequence[int]) -> None:
    """A released daemon's job, which goes one way and gets all its segments at the end."""
    out, back = ((), job.parts) if job.back else (job.parts, ())
    parked: list[int] = []
    both = Exchange(job.name, job.gpu_uuid, out, back)
    unparked = _copy(daemon, both, fds, lambda _, fd: parked.append(fd))
    daemon.send(jobs.Done(), parked + unparked)


def _copy(
    daemon: DaemonChannel, job: Exchange, fds: Sequence[int], hand_over: Callable[[int, int], None]
) -> list[int]:
    """Returns the unparked segments' descriptors."""
    assert job.gpu_uuid is not None
    start_context(gpu := find_gpu(job.gpu_uuid))
    handles = [Handle(part.size, fd) for part, fd in zip(job.out + job.back, fds, strict=True)]
    waiting = collections.deque(zip(job.back, handles[len(job.out) :], strict=True))
    leaving, coming = (sum(part.size for part in parts) for parts in (job.out, job.back))
    writables: list[WritableSegment] = []

    def unpark_next() -> int:
        part, memfd = waiting.popleft()
        if part.id not in _pinned and (copy := parking.map_if_huge(gpu, memfd)):
            _pinned[part.id] = copy
        with device.explaining_no_room(job.name, coming):
            writables.append(parking.unpark(device, memfd, _pinned.get(part.id), copier))
        os.close(memfd.fd)
        return part.size

    with Vmm(gpu) as device, Copier(coming, daemon.report) as copier:
        if leaving and leaving > Memfd().free_bytes():
            raise Memfd().no_room(job.name, leaving)
        if coming > (free := device.free_bytes()) + leaving:
            raise device.no_room(job.name, coming)
        gpu.make_current()
        copier.advance(0)
        kept = [_pinned[part.id] for part in job.back if part.id in _pinned]
        if not leaving and sum(copy.pinned for copy in kept) == coming:
            with device.explaining_no_room(job.name, coming):
                writables += parking.unpark_pinned(device, kept, copier)
            close_all([handle.fd for handle in handles])
            waiting.clear()
        room = min(job.room, free)
        with contextlib.closing(parking.park(gpu, handles[: len(job.out)])) as parked:
            for index, (memfd, copy) in enumerate(parked):
                _pinned[job.out[index].id] = copy
                hand_over(index, memfd.fd)
                room += memfd.size
                while waiting and waiting[0][0].size <= room:
                    room -= unpark_next()
        while waiting:
            unpark_next()
        gpu.synchronize()
        return [writable.export().fd for writable in writables]
