"""The processes that have registered, and telling them when sharing is worth another try."""

import asyncio
import dataclasses

from weighthost._common import render
from weighthost._protocol import messages
from weighthost._protocol.reports import ClientInfo, within_limits
from weighthostd.api.names import awaited_name
from weighthostd.api.session import Session
from weighthostd.core.replicas import ProcessId, Program
from weighthostd.lifecycle.daemon import Daemon, Registration

# A try may cost a process a pass over its weights, so changes that come together count as one.
_GATHER_SECONDS = 1.0

_MAX_NOTE_LENGTH = 1000


class Registrations:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        # By session: whether something has changed since it was last told to try again.
        self._is_owed: dict[Session, bool] = {}
        self._telling: asyncio.TimerHandle | None = None
        daemon.on_change.append(lambda _: self.note_chance())

    def note(self, session: Session, present: messages.Present) -> None:
        role = render.plain(present.role[:40]) or None
        client = session.client(present.label)
        process, models = session.process(present.process), within_limits(present.models)
        if present.program:
            process = _supervised(process, present)
            client = dataclasses.replace(client, pid=process.pid)
            self._note_program(session, present, process, client)
        before = self._daemon.registrations.get(session)
        self._daemon.registrations[session] = Registration(
            session.peer, process, client, role, models, before.awaits if before else ()
        )
        self._is_owed.setdefault(session, False)
        self._tell_if_owed(session)

    def note_awaited(self, session: Session, sources: tuple[str, ...]) -> None:
        if before := self._daemon.registrations.get(session):
            now = self._daemon.registrations[session] = dataclasses.replace(before, awaits=sources)
            if awaited_name(self._daemon, now):  # It has come since the process looked.
                self.note_chance()

    def _note_program(
        self, session: Session, present: messages.Present, process: ProcessId, client: ClientInfo
    ) -> None:
        said, supervisor = present.program, session.process(present.process)
        assert said is not None
        new = Program(process, supervisor, client, session.tell)
        program = self._daemon.evictor.programs.setdefault(session, new)
        program.process, program.asleep = process, said.asleep
        program.note = render.plain(said.note[:_MAX_NOTE_LENGTH])
        program.contexts = {each.gpu_uuid: each.size for each in said.contexts if each.size > 0}
        if said.uses != program.uses:
            program.uses, program.last_used = said.uses, self._daemon.catalog.next_use()
        self._daemon.notify_change()

    def end(self, session: Session) -> None:
        self._daemon.registrations.pop(session, None)
        self._is_owed.pop(session, None)

    def apply_rights(self) -> None:
        for session in self._is_owed:
            if not self._daemon.settings.access.may_connect(session.peer):
                session.hang_up()
        self.note_chance()

    def note_chance(self) -> None:
        """Call this when room, a model or a right may have come."""
        if self._is_owed and not self._telling:
            self._telling = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._tell_all)

    def _tell_all(self) -> None:
        self._telling = None
        for session in self._is_owed:
            self._is_owed[session] = True
            self._tell_if_owed(session)

    def _tell_if_owed(self, session: Session) -> None:
        process = self._daemon.registrations[session]
        if self._is_owed[session] and (process.models or awaited_name(self._daemon, process)):
            self._is_owed[session] = False
            session.tell(messages.TryAgain())


def _supervised(supervisor: ProcessId, present: messages.Present) -> ProcessId:
    """A supervisor counts processes as its program does, and perhaps as the daemon does too."""
    assert present.program is not None
    program = present.program.process
    if supervisor.pid == present.process.pid:
        return ProcessId(supervisor.uid, program.pid)
    return ProcessId(supervisor.uid, None, program.family[:16], program.pid)
