"""The process that decides when one gated program sleeps, and answers the callers that wait.

The gate starts it, starts another if it dies, and ends it by ending. Its one thread looks at the
gate at each tick, and whenever a caller rings.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import select
import socket
import struct
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weighthost._gate import requests, rules
from weighthost._gate.claim import Claim
from weighthost._gate.driver import BrokenError, Driver
from weighthost._gate.link import Link, ProgramEnded, Status
from weighthost._gate.requests import Report, Weights
from weighthost._gate.sleeper import SPARE_BYTES, Sleeper
from weighthost._protocol import messages
from weighthost._rpc import presence
from weighthost._rpc.connection import explain
from weighthost._rpc.contact import Contact
from weighthost._rpc.deadline import Deadline
from weighthost.errors import DeviceError, ModelNotFoundError, WeightHostError

# How long a program that is exiting waits for room.
_EXIT_SECONDS = 2.0
# How long a program has to choose a newer version, if its own is lost.
_LOST_SECONDS = 2.0
# How often a program's memory is measured, at most.
_MEASURE_SECONDS = 1.0

_STAYS = "its CUDA context stays on the GPU: "


class Supervisor:
    def __init__(self, fds: list[int], driver: type[Driver], options: Mapping[str, Any]) -> None:
        self._link, self._requests = Link(fds[0]), socket.socket(fileno=fds[1])
        credentials = self._link.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid = struct.unpack("3i", credentials)[0]
        self._process = messages.Process(b"", pid)
        self._driver = driver(self._link, pid)
        self._sleeper = Sleeper(self._link, self._driver, pid, fds[2], options.get("socket"))
        self._seconds = math.inf if options.get("sleep_after") is None else options["sleep_after"]
        program = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        label = options.get("label") or f"{socket.gethostname()}:{program}"
        self._contact = Contact(options.get("socket"), label)
        self._turn = rules.Turn(time.monotonic())
        # A program that shares weights decides for itself when to sleep, and calls `look`.
        self._program_decides = False
        self._note = ""
        self._uses, self._contexts = 0, dict[str, int]()
        self._measured_at, self._measured_bytes = -math.inf, 0
        self._suspend_at = self._refused_at = -math.inf
        self._deadline: Deadline | None = None
        self._has_refused = False  # Since the program last looked.

    def run(self) -> None:
        while True:
            # First of all comes a request that a killed supervisor has left half done.
            while select.select([self._requests], [], [], 0)[0] and not self._serve():
                pass
            self._tick()
            self._tell_daemon()
            select.select([self._requests, self._link.socket], [], [], rules.TICK_SECONDS)

    def _serve(self) -> bool:
        """Returns whether the next packet was a request, and not a bell."""
        # A request stays in the socket until it is answered, for the next supervisor's sake.
        packet = self._requests.recv(requests.MOST_BYTES, socket.MSG_PEEK)
        if not packet:
            raise ProgramEnded
        if packet != requests.BELL:
            number, method, arguments = pickle.loads(packet)
            try:
                result = getattr(self, method)(*arguments)
            except (WeightHostError, OSError) as error:
                result = error
            self._requests.send(pickle.dumps((number, result)))
        self._requests.recv(requests.MOST_BYTES)
        return packet != requests.BELL

    def _tick(self) -> None:
        status, now = self._link.look(), time.monotonic()
        if status.is_shut:
            self._suspend_if_due(status)
            if status.waiting:
                self._wake_for_callers(status)
            return
        if status.waiting and status.wanted_bytes:
            self._make_room(status.wanted_bytes)
        elif self._turn.note(now, status.entered, is_running=status.entered != status.left):
            self._uses += 1
        self._measure(status, now)
        if not self._program_decides:
            if self._turn.is_idle(now, self._seconds, presence.asked_to_sleep_at):
                self._sleep_unasked(status.entered)
            elif self._turn.is_over(now, presence.asked_to_sleep_at):
                self._sleep_unasked(None)

    def _measure(self, status: Status, now: float) -> None:
        may_have_grown = status.allocated_bytes != self._measured_bytes or not self._contexts
        if may_have_grown and now >= self._measured_at + _MEASURE_SECONDS:
            self._measured_at, self._measured_bytes = now, status.allocated_bytes
            with contextlib.suppress(WeightHostError):
                self._contexts = self._sleeper.contexts()

    def _tell_daemon(self) -> None:
        is_asleep = self._sleeper.notes.is_suspended
        can_give = not (is_asleep or self._note.startswith(_STAYS))
        contexts = tuple(messages.Context(*each) for each in self._contexts.items() if can_give)
        program = messages.Program(self._process, is_asleep, self._note, contexts, self._uses)
        presence.speak_for(self._contact, program)

    def _sleep_unasked(self, seen: int | None) -> None:
        try:
            if why := self._sleeper.why_contexts_stay():
                raise DeviceError(why)
            self.sleep({}, {}, seen)
        except DeviceError as error:
            self._note = _STAYS + str(error)
            self._turn.note_failure(time.monotonic())

    def _suspend_if_due(self, status: Status) -> None:
        now = time.monotonic()
        # A program that was asked for its room gives it up even if it wants it again at once.
        is_wanted = status.waiting and not self._turn.is_asked(now, presence.asked_to_sleep_at)
        if is_wanted or now < self._suspend_at or self._sleeper.notes.is_suspended:
            return
        try:
            self._sleeper.suspend()
            self._note = ""
        except (WeightHostError, OSError) as error:
            self._note = self._sleeper.notes.why_broken or _STAYS + str(error)
        self._suspend_at = time.monotonic() + rules.RETRY_SECONDS
        self._tell_daemon()

    def _wake_for_callers(self, status: Status) -> None:
        """One try. Between two tries the program can ask for something else, if it can run."""
        if self._deadline is None:
            seconds = _EXIT_SECONDS if status.is_exiting else rules.WAKE_SECONDS
            # A program makes further calls as it cleans up after an error.
            is_cleaning_up = time.monotonic() < self._refused_at + 1
            self._deadline = Deadline(0 if is_cleaning_up else seconds)
        deadline = self._deadline
        try:
            self._wake(deadline)
        except (WeightHostError, OSError) as error:
            has_had_time = (deadline.seconds or 0) - deadline.left() > _LOST_SECONDS
            is_lost = isinstance(error, ModelNotFoundError) and has_had_time
            if deadline.passed or is_lost or isinstance(error, BrokenError):
                if deadline.seconds:
                    print(f"weighthost: process {self._process.pid} {self._note}", file=sys.stderr)
                self._deadline, self._refused_at = None, time.monotonic()
                self._has_refused = True
                self._link.refuse()

    def _wake(self, deadline: Deadline) -> None:
        began = time.monotonic()
        try:
            self._sleeper.wake(deadline)
        except (WeightHostError, OSError) as error:
            why = error if isinstance(error, WeightHostError) else explain(error)
            self._note = f"cannot wake: {why}"
            raise
        finally:
            self._suspend_at = time.monotonic() + rules.RETRY_SECONDS
        now = time.monotonic()
        self._turn, self._deadline = rules.Turn(now, min(now - began, 1.0)), None
        if not self._note.startswith(_STAYS):
            self._note = ""

    def _make_room(self, size: int) -> None:
        """For an allocation that has failed. The gate does not know on which GPU."""
        with contextlib.suppress(WeightHostError, OSError):
            gpus = self._driver.contexts() or {self._driver.first_gpu(): None}
            sizes = {
                uuid: size + SPARE_BYTES
                for uuid, own in gpus.items()
                if size + (own or 0) < self._driver.memory(uuid)[1]
            }
            if sizes:
                with self._sleeper.room(sizes, Deadline(rules.WAKE_SECONDS)):
                    self._link.open()
                    time.sleep(rules.TICK_SECONDS / 2)  # For the caller to take the room.
                return
        self._link.refuse()

    # The program's requests follow.

    def look(self, process: messages.Process, asleep: set[int]) -> Report:
        """`asleep` are the keys of the weights that the program still wants, and has not mapped."""
        self._program_decides, self._process = True, process
        self._sleeper.keep_only(asleep)
        status = self._link.look()
        if status.is_shut:  # A killed supervisor may have left this undone.
            self._suspend_if_due(status)
        # A caller that holds Python's lock keeps the program from waking on a newer version.
        has_woken = bool(status.waiting or not status.is_shut or self._has_refused)
        self._has_refused = False
        is_running = status.entered != status.left or bool(status.waiting)
        return Report(status.entered, is_running, has_woken, presence.asked_to_sleep_at, self._note)

    def sleep(
        self, weights: dict[int, Weights], own_calls: Mapping[str, int], seen: int | None
    ) -> bool:
        """With `seen`, only if `Report.calls` is still that. The contexts go at the next tick."""
        if self._link.look().is_shut and self._sleeper.notes.sizes:
            return True
        if not self._link.look().is_shut and not self._link.shut(seen, rules.DRAIN_SECONDS):
            return False
        self._sleeper.notes.own_calls = own_calls
        try:
            if rules.is_capturing(self._link.count):
                raise DeviceError("this process cannot sleep while it captures a CUDA graph")
            self._sleeper.take_over(weights)
        except WeightHostError:  # Or a kernel has faulted. Nothing has been unmapped.
            self._sleeper.keep_only(set())
            self._link.open()
            raise
        self._suspend_at = -math.inf
        return True

    def let_go(self, key: int, claim: Claim) -> bool:
        """Give up the weights' memory too, unless the program has been woken meanwhile."""
        if is_asleep := bool(self._link.look().is_shut):
            self._sleeper.let_go(key, claim)
        return is_asleep

    def wake(self, claims: Mapping[int, Claim | None], seconds: float) -> dict[int, int]:
        """Wake with these weights. None stands for the same. Returns each one's mapped version."""
        weights = self._sleeper.notes.weights
        if self._link.look().is_shut:
            self._sleeper.keep_only(set(claims))
            for key, claim in claims.items():
                if claim and key in weights:
                    self._sleeper.let_go(key, claim)
            self._wake(Deadline(seconds))
        return {key: each.shown for key, each in weights.items()}


def main(driver: type[Driver] = Driver) -> None:
    fds = [int(each) for each in sys.argv[1].split()]
    # Of the program's files, only its standard error stays open here.
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {*fds, 2}:
        with contextlib.suppress(OSError):
            os.close(fd)
    for _ in range(2):
        os.open(os.devnull, os.O_RDWR)
    options = json.loads(os.environ.get("WEIGHTHOST_RUN", "{}"))
    with contextlib.suppress(ProgramEnded, ConnectionError):
        Supervisor(fds, driver, options).run()
