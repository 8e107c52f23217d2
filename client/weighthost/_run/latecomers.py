"""Under `--follow`: finding the name of a source, which may be hosted only after it was loaded."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref

from weighthost._common import fork, render
from weighthost._common.background import Background, NoThreadError
from weighthost._common.living import Living
from weighthost._rpc import admin, presence
from weighthost._rpc.waiting import unasked
from weighthost._share.options import Options
from weighthost._transport.address import StrPath
from weighthost.errors import ModelNotFoundError, WeightHostError

# The paths or addresses from which the operator may have loaded the same, the likeliest first.
Sources = tuple[str, ...]


def sources_at(path: StrPath) -> Sources:
    return render.plain(os.path.abspath(path)), render.plain(os.path.realpath(path))


def name_of(sources: Sources, options: Options) -> str | None:
    with options.connect() as connection:
        return admin.name_of(connection, sources)


def name_to_follow(sources: Sources, options: Options) -> str:
    if name := name_of(sources, options):
        return name
    raise ModelNotFoundError(f"it has no name to follow until `weightctl load {sources[0]}`")


class Latecomer:
    """Waits for its sources to have a name, and from then on tells the daemon that it is behind."""

    def __init__(self, sources: Sources, options: Options, name: str | None = None) -> None:
        self.sources, self.name = sources, name
        self._options = options
        self._is_waiting, self._generation = True, fork.generation
        self._withdraw = weakref.finalize(self, _withdraw, id(self))
        self._withdraw.atexit = False
        waiting.add(self)
        _listen()
        presence.register(options)

    def look(self) -> None:
        with contextlib.suppress(WeightHostError):
            self.name = self.name or name_of(self.sources, self._options)
        if self.name and self._is_waiting:
            self.on_name()
        presence.await_name(id(self), () if self.name else self.sources)
        if not self._is_waiting:  # Another thread may have stopped it meanwhile.
            _withdraw(id(self))

    def look_after_fork(self) -> None:
        """For the start of a call. A forked child has heard no news until its first."""
        if self._is_waiting and self._generation != fork.generation:
            self._generation = fork.generation
            presence.register(self._options)
            with unasked():
                self.look()

    def on_name(self) -> None:
        raise NotImplementedError

    def tell_why_behind(self, reason: str) -> None:
        if self.name and self._is_waiting:
            presence.report(id(self), self.name, behind=reason)

    def stop(self) -> None:
        self._is_waiting = False
        waiting.discard(self)
        self._withdraw()


class Refusal(Latecomer):
    """Shows that a process does not follow, and why: until `stop`, or the end of any `owner`."""

    def __init__(
        self,
        sources: Sources,
        options: Options,
        owner: object,
        reason: str,
        name: str | None = None,
    ) -> None:
        self._reason = reason
        super().__init__(sources, options, name)
        if owner is not None:
            weakref.finalize(owner, self.stop).atexit = False
        self.look()

    def on_name(self) -> None:
        self.tell_why_behind(self._reason)


waiting = Living[Latecomer]()


def _withdraw(key: int) -> None:
    presence.report(key, "")
    presence.await_name(key)


@functools.cache
def _listen() -> None:
    def look() -> None:
        for latecomer in waiting:
            latecomer.look()

    def look_soon() -> None:
        with contextlib.suppress(NoThreadError):
            Background(look).wait(0)  # The thread that listens must not wait for the daemon.

    presence.on_chance(look_soon)
