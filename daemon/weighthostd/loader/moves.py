"""Parking segments and unparking them, in a loader that keeps their host copies pinned."""

import collections
import contextlib
import os
from collections.abc import Sequence

from weighthost._protocol import messages
from weighthost._segments.base import Handle
from weighthost._segments.copier import Copier
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm
from weighthost._transport.channel import close_all
from weighthostd.core.jobs import Done, Exchange, Parked
from weighthostd.loader import parking
from weighthostd.loader.daemon_channel import DaemonChannel
from weighthostd.loader.placement import find_gpu, start_context

# By part id, until the daemon says that it has freed the memfd.
_pinned: dict[bytes, parking.HostCopy] = {}


def exchange(daemon: DaemonChannel, job: Exchange, fds: Sequence[int]) -> None:
    """Closes `fds`. After an error, the process has to exit to free the rest."""
    for id in job.unpin:
        if copy := _pinned.pop(id, None):
            copy.close()
    unparked = _copy(daemon, job, fds) if fds else []
    daemon.send(Done(), unparked)
    close_all(unparked)


def _copy(daemon: DaemonChannel, job: Exchange, fds: Sequence[int]) -> list[int]:
    """Returns the unparked segments' descriptors."""
    assert job.gpu_uuid is not None
    gpu = find_gpu(job.gpu_uuid)
    start_context(gpu)
    handles = [Handle(part.size, fd) for part, fd in zip(job.out + job.back, fds, strict=True)]
    waiting = collections.deque(zip(job.back, handles[len(job.out) :], strict=True))
    leaving, coming = (sum(part.size for part in parts) for parts in (job.out, job.back))

    def unpark_within(room: int) -> int:
        """Unpark as many of the waiting segments as fit. Returns the room that is left."""
        batch = []
        while waiting and waiting[0][0].size <= room:
            part, memfd = waiting.popleft()
            room -= part.size
            if part.id not in _pinned and (copy := parking.map_if_huge(gpu, memfd)):
                _pinned[part.id] = copy
            batch.append((memfd, _pinned.get(part.id)))
        returns.start(batch, may_wait=job.in_turns and not leaving)
        close_all(memfd.fd for memfd, _ in batch)
        return room

    device = Vmm(gpu)
    Memfd().check_room(job.name, leaving)
    free = device.free_bytes()
    if coming > free + leaving:
        raise device.no_room(job.name, coming)
    gpu.make_current()
    with (
        device.explaining_no_room(job.name, coming),
        Copier(coming, daemon.report) as copier,
        parking.Returns(gpu, copier) as returns,
        contextlib.closing(parking.park(gpu, handles[: len(job.out)])) as parked,
    ):
        copier.advance(0)
        room = min(job.room, free)
        for index, (memfd, copy) in enumerate(parked):
            _pinned[job.out[index].id] = copy
            daemon.ask(Parked(index), messages.Reserved, [memfd])
            os.close(memfd)
            room = unpark_within(room + job.out[index].size)
        unpark_within(coming)
        return returns.finish()
