"""Taking a supervised program off the GPU, and bringing it back."""

from __future__ import annotations

import collections
import contextlib
import errno
import fcntl
import functools
import os
import pickle
import resource
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from weighthost._common import host_memory, render
from weighthost._common.background import Background
from weighthost._gate import rules
from weighthost._gate.claim import Claim
from weighthost._gate.driver import BrokenError, Driver
from weighthost._gate.link import Link
from weighthost._gate.requests import Weights
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease
from weighthost._rpc.presence import identity
from weighthost.errors import DaemonUnavailableError, DeviceError, OutOfMemoryError

# Asked for beyond what is needed, since a restore that runs out of memory cannot be repeated.
SPARE_BYTES = 128 << 20

# More than a context takes before the program allocates anything.
_CONTEXT_BYTES = 1 << 30

# Beyond those that the driver closed, since the weights' descriptors arrive after a restore.
_SPARE_DESCRIPTORS = 32

# While a context is restored, the driver allocates for nobody else. So the daemon's loader gets a
# moment to make its segments first. Its copy then runs beside the restore.
_HEAD_START_SECONDS = 0.04


@dataclass
class Notes:
    """All that the next supervisor needs, if this one is killed. Saved before each step."""

    addresses: dict[str, int]
    # By a key of the program's choice.
    weights: dict[int, Weights] = field(default_factory=dict)
    own_calls: Mapping[str, int] = field(default_factory=dict)
    # By UUID: the room that a restore needs. Empty unless the contexts may be suspended.
    sizes: dict[str, int] = field(default_factory=dict)
    descriptors: int = 0
    is_suspended: bool = False
    # Whether some of the weights may be mapped, as after a step that was cut short.
    may_be_mapped: bool = False
    why_broken: str = ""


class Sleeper:
    """`socket` is the daemon's. `notes_fd` is a file that the gate keeps."""

    def __init__(
        self, link: Link, driver: Driver, pid: int, notes_fd: int, socket: str | None
    ) -> None:
        self._link, self._driver, self._pid = link, driver, pid
        self._notes_fd, self._socket = notes_fd, socket
        # By key: what keeps weights on the GPU until the program has a lease of its own again.
        self._leases: dict[int, Lease] = {}
        if saved := os.pread(notes_fd, os.fstat(notes_fd).st_size, 0):
            self.notes: Notes = pickle.loads(saved)
        else:
            names = *driver.functions, "fcntl", "close"
            self.notes = Notes({name: link.find(name) for name in names})
            self._save()
        link.addresses = self.notes.addresses

    def _save(self) -> None:
        os.pwrite(self._notes_fd, pickle.dumps(self.notes), 0)

    def why_contexts_stay(self) -> str:
        if self._link.look().has_bypass:
            return "a library calls the driver past the gate; build that library without -fno-plt"
        return rules.obstacle(self._link.count, self.notes.own_calls)

    def contexts(self) -> dict[str, int]:
        """By UUID: the most that the program may be taking of each GPU."""
        listed = self._driver.contexts()
        return {uuid: size or self._most_bytes(uuid) for uuid, size in listed.items()}

    def _most_bytes(self, uuid: str) -> int:
        free, total = self._driver.memory(uuid)
        return min(total - free, self._link.look().allocated_bytes + _CONTEXT_BYTES)

    def take_over(self, weights: dict[int, Weights]) -> None:
        """Unmap the weights, with the gate shut. They are this supervisor's to bring back."""
        self.keep_only(set())
        for each in weights.values():
            # The program may close its own at any time.
            each.fds = [self._link.call("fcntl", fd, fcntl.F_DUPFD_CLOEXEC, 0) for fd in each.fds]
            if -1 in each.fds:
                self._close(each)
        self.notes.weights, self.notes.may_be_mapped = weights, True
        self._save()
        self._unmap()

    def _unmap(self) -> None:
        if self.notes.may_be_mapped:
            self._driver.unmap([p for each in self.notes.weights.values() for p in each.places])
            self.notes.may_be_mapped = False
            self._save()

    def let_go(self, key: int, claim: Claim) -> None:
        """From now on, these weights come back by way of the daemon."""
        self.notes.weights[key].claim = claim
        self._close(self.notes.weights[key])

    def keep_only(self, keys: set[int]) -> None:
        for key in self.notes.weights.keys() - keys:
            self._close(self.notes.weights.pop(key))
        for key in self._leases.keys() - keys:
            self._leases.pop(key).close()

    def _close(self, weights: Weights) -> None:
        fds, weights.fds = weights.fds, []
        self._save()
        for fd in fds:
            self._link.call("close", fd)

    def suspend(self) -> None:
        """Move the contexts to host memory, with the gate shut. Raises if they stay."""
        notes, listed = self.notes, None
        if not notes.sizes:  # Otherwise a killed supervisor has begun.
            listed, notes.sizes = self._driver.contexts(), self._sizes_if_may_suspend()
            self._save()
        if not notes.sizes:
            return
        try:
            resident, descriptors = self._resident_bytes(), self._open_descriptors()
            self._driver.suspend()
        except (DeviceError, OSError):
            self._resume()
            raise
        notes.is_suspended = True
        if listed is not None:
            # The driver has moved the contexts into the program's memory, less some tables.
            moved = (self._resident_bytes() - resident) * 9 // 8
            notes.sizes = {uuid: (listed.get(uuid) or moved) + SPARE_BYTES for uuid in notes.sizes}
            notes.descriptors = descriptors - self._open_descriptors() + _SPARE_DESCRIPTORS
        self._save()

    def _sizes_if_may_suspend(self) -> dict[str, int]:
        if why := self.why_contexts_stay():
            raise DeviceError(why)
        self._driver.is_suspended()  # Raises if the driver cannot do this at all.
        sizes = {uuid: size + SPARE_BYTES for uuid, size in self.contexts().items()}
        for uuid in sizes:
            self._driver.memory(uuid)  # Or there would be no safe way back.
        if (needed := sum(sizes.values())) > host_memory.available_bytes():
            raise OutOfMemoryError(
                f"it needs up to {render.size(needed)} of host memory, and the machine or the "
                "process's cgroup has less"
            )
        return sizes

    def wake(self, deadline: Deadline) -> None:
        """Bring everything back, and open the gate. After an error the program sleeps on."""
        if self.notes.why_broken:
            raise BrokenError(self.notes.why_broken)
        with contextlib.ExitStack() as undo:
            fetches = {
                key: Background(functools.partial(_lease, each.claim, deadline))
                for key, each in self.notes.weights.items()
                if not each.fds
            }
            undo.callback(self._close_leases, fetches)
            self._restore_beside(fetches, deadline)
            for key in list(fetches):
                self._leases[key] = fetches.pop(key).result()
            self._unmap()  # Whatever an earlier try has left.
            self.notes.may_be_mapped = True
            self._save()
            undo.callback(self._unmap)
            for key, each in self.notes.weights.items():
                self._map(each, self._leases.get(key))
            undo.pop_all()
        self._save()
        self._link.open()
        for each in self.notes.weights.values():
            self._close(each)

    def _close_leases(self, fetches: Mapping[int, Background[Lease]]) -> None:
        for fetch in fetches.values():
            with contextlib.suppress(Exception):
                fetch.result().close()
        while self._leases:
            self._leases.popitem()[1].close()

    def _map(self, weights: Weights, lease: Lease | None) -> None:
        for at, place in enumerate(weights.places):
            if lease is None:
                self._driver.map(place, weights.fds[at])
                continue
            fd = self._link.give(lease.fds[lease.manifest.segments[place.segment].descriptor])
            try:
                self._driver.map(place, fd)
            finally:
                self._link.call("close", fd)
        weights.shown = weights.claim.model.version

    def _restore_beside(self, fetches: Mapping[int, Background[Lease]], deadline: Deadline) -> None:
        """Restore the contexts while the daemon brings the weights back, if both have room."""
        both = collections.Counter(self.notes.sizes)
        for key in fetches:
            for place in self.notes.weights[key].places:
                both[place.gpu_uuid] += place.size
        head_start = Deadline(_HEAD_START_SECONDS)
        if fetches and any(self._driver.memory(uuid)[0] < size for uuid, size in both.items()):
            head_start = deadline
            # Less may do, if another process has brought the weights back already.
            with contextlib.suppress(OutOfMemoryError), self.room(both, deadline):
                pass
        for fetch in fetches.values():
            fetch.wait(head_start.left())
        if self.notes.sizes:
            with self.room(self.notes.sizes, deadline):
                # The driver opens its devices again in the program.
                limit, _ = resource.prlimit(self._pid, resource.RLIMIT_NOFILE)
                if self._open_descriptors() + self.notes.descriptors > limit:
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                self._resume()

    def _resume(self) -> None:
        try:
            self._driver.resume()
        except BrokenError as error:
            why = f"the CUDA context cannot come back: {error}; restart this process"
            self.notes.why_broken = why
            raise BrokenError(why) from None
        else:
            self.notes.sizes, self.notes.is_suspended = {}, False
        finally:
            self._save()

    @contextlib.contextmanager
    def room(self, sizes: Mapping[str, int], deadline: Deadline) -> Iterator[None]:
        """Have the daemon make room and keep it for the block, and check that the room is there."""
        with contextlib.ExitStack() as reserved:
            for uuid, size in sizes.items():
                with contextlib.suppress(DaemonUnavailableError):
                    connection = reserved.enter_context(Connection(self._socket, deadline))
                    free = self._driver.memory(uuid)[0]
                    request = messages.MakeRoom(uuid, size, free, identity())
                    connection.request(request, messages.Reserved, deadline=deadline)
                if (free := self._driver.memory(uuid)[0]) < size:
                    raise OutOfMemoryError(
                        f"this process needs {render.size(size)} on {uuid}, and "
                        f"{render.size(free)} is free; stop what else is using the GPU"
                    )
            yield

    def _open_descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self._pid}/fd"))

    def _resident_bytes(self) -> int:
        with open(f"/proc/{self._pid}/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _lease(claim: Claim, deadline: Deadline) -> Lease:
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(Connection(claim.socket, deadline))
        lease = claim.redeem(connection, claim.look_up(connection, deadline), deadline, None)
        undo.pop_all()
        return lease
