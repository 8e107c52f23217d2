"""Finding the build of a source, or having one engine make it.

A checkpoint's build has a name of its own. A followed name's builds are the versions of one name,
so that each has the layout of the one before, and swaps in place. Engines with one layout take
turns, so that only one of them reads the source.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vllm.logger import init_logger

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._protocol import messages
from weighthost._protocol.names import pack_metadata
from weighthost._publish.replica import publish_replica
from weighthost._rpc.connection import Connection
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease, Target, default_label
from weighthost._rpc.pieces import Piece
from weighthost._share.builds import is_trusted, turn
from weighthost._weights.devices import gpu_named
from weighthost.errors import ModelNotFoundError, SourceError
from weighthost.integrations._vllm import converting, layout, sources
from weighthost.integrations._vllm.options import Options, check_engine
from weighthost.integrations._vllm.ranks import Ranks
from weighthost.integrations._vllm.sources import Checkpoint, Source, Version

# vLLM shows only the loggers under its own name.
log = init_logger("vllm.weighthost")

# A build may go between being found and being leased.
_ATTEMPTS = 3

# Of a checkpoint's digest, in a name.
_DIGEST_DIGITS = 16


@dataclass(frozen=True)
class _Build:
    """`version` is None if the build has yet to be made."""

    name: str
    version: int | None
    metadata: dict[str, Any]


class Builds:
    """One engine's builds. The constructor and each public method are collectives."""

    def __init__(self, config: Any) -> None:
        options = Options.of(config.load_config)
        self.ranks = ranks = Ranks(options)
        self.options = replace(options, label=f"{default_label()} rank {ranks.rank}")
        check_engine(config, options, len({*ranks.hosts}))
        self.gpu = gpu_named("the engine", torch.device(config.device_config.device).type)
        self._family = layout.family_of(config, options.follow, ranks, self.gpu)
        # The checkpoint's digest, once known. A sleeper wakes on that, whatever the files do.
        self._content: str | None = None
        # Building a model changes the configuration.
        self._config = copy.deepcopy(config)

    def checkpoint(self) -> Checkpoint:
        return self.ranks.once(lambda: Checkpoint.of(self._config.model_config))

    def first(self) -> tuple[Source, Lease]:
        """The source that a starting engine serves, and a lease on this rank's shard of it."""
        with contextlib.ExitStack() as held:
            source = self.ranks.once(lambda: self._followed(held)) or self.checkpoint()
            return source, self.lease(source)

    def _followed(self, held: contextlib.ExitStack) -> Version | None:
        """The followed name's current version, if it has one, which stays while it is `held`."""
        name = self.options.follow
        if name is None:
            return None
        connection = held.enter_context(self.options.connect())
        current = functools.partial(sources.current, connection, name, Deadline())
        lease = Lease.current(connection, current, self.options.label)
        return Version.of(held.enter_context(lease)) if lease else None

    def lease(self, source: Source) -> Lease:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(ModelNotFoundError):
                return self._lease(source)
        return self._lease(source)

    def _lease(self, source: Source) -> Lease:
        ranks = self.ranks
        with contextlib.ExitStack() as turns, contextlib.ExitStack() as undo:
            build = ranks.once(lambda: self._find(source))
            if not all(ranks.gather(build is not None)):
                ranks.each(lambda: self._wait_for_turn(turns))
                build = ranks.once(lambda: self._find(source) or self._find_by_content(source))
            assert build is not None
            if isinstance(source, Checkpoint):
                self._content = build.metadata["content"]
            version = self._make(build, source)
            target = Target(build.name, version, self.gpu.uuid if self.gpu else None)
            lease = ranks.each(lambda: undo.enter_context(self.hold(target)))
            undo.pop_all()
        did = "loaded and hosted as" if build.version is None else "shared from"
        log.info("weighthost: %s is %s %s@%d", source, did, build.name, version)
        return lease

    def hold(self, target: Target) -> Lease:
        """A lease, for this rank alone."""
        pieces = [Piece(target.gpu_uuid, self.ranks.shard)]
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(self.options.connect())
            lease = Lease(connection, target, self.options.label, follow=False, pieces=pieces)
            undo.pop_all()
        return lease

    def _wait_for_turn(self, turns: contextlib.ExitStack) -> None:
        if self.ranks.rank == 0:  # If each host took its own, two engines could block each other.
            turns.enter_context(turn(self._family, self.options, again=True))

    def _hosted(self) -> list[_Build]:
        """The builds with this engine's layout, the newest first."""
        with self.options.connect() as connection:
            return [build for _, build in sorted(_dated(connection, self._family), reverse=True)]

    def _find(self, source: Source) -> _Build | None:
        """Reads no weights."""
        hosted = self._hosted()
        if isinstance(source, Version):
            return _having(hosted, "content", source.key)
        if self._content and (found := _having(hosted, "content", self._content)):
            return found
        if self._content and (self.options.build or not source.stamp):
            raise SourceError(f"the daemon has lost the weights of {source}; restart the engine")
        if name := self.options.build:
            found = next((each for each in hosted if each.name == name), None)
            what = f"{name} is not hosted, or was made for other settings"
        elif source.stamp:
            return _having(hosted, "stamp", source.stamp)
        else:
            found = _having(hosted, "source", source.path)
            what = f"{source} has no weight files, and none are hosted from there for this engine"
        if found is None:
            others = [f"{each.name} (from {each.metadata['source']})" for each in hosted]
            choice = f', or choose with {{"build": NAME}} among {render.some(others, 4)}'
            raise SourceError(f"{what}; give vLLM a whole checkpoint{choice if others else ''}")
        return found

    def _find_by_content(self, source: Source) -> _Build:
        metadata = {"source": str(source)}
        if isinstance(source, Version):
            return _Build(self._family, None, metadata | {"content": source.key})
        source.check_unchanged(self._config.model_config)
        content = source.content()
        name = self._family if self.options.follow else f"{self._family}-{content[:_DIGEST_DIGITS]}"
        new = _Build(name, None, metadata | {"content": content, "stamp": source.stamp})
        return _having(self._hosted(), "content", content) or new

    def _make(self, build: _Build, source: Source) -> int:
        """Other hosts may have to load, even if this one has the build."""
        conversion = converting.Conversion(self._config, source, self.options)
        with contextlib.closing(conversion):
            self.ranks.each(lambda: None if build.version else conversion.run())
            return self.ranks.each(lambda: build.version or self._publish(build, conversion))

    def _publish(self, build: _Build, conversion: converting.Conversion) -> int:
        request = messages.Publish(
            build.name,
            0,
            self.options.label or "",
            metadata=pack_metadata(build.metadata),
            transient=True,
            shard=self.ranks.shard,
        )
        with self.options.connect() as connection, torch._C.DisableTorchFunction():
            return publish_replica(connection, request, self.gpu, conversion.contents())[0].version


def _dated(connection: Connection, family: str) -> Iterator[tuple[tuple[str, int, str], _Build]]:
    held = {
        (each.name, each.version)
        for each in connection.request(messages.List(), messages.Models).models
        if each.name.startswith(family)
        and each.state not in ("lost", "failed")
        and is_trusted(each)
    }
    for name in {name for name, _ in held}:
        history = connection.request(messages.History(name, wait=False), messages.Versions)
        for each in history.versions:
            if (name, each.version) in held and "source" in each.metadata:
                build = _Build(name, each.version, dict(each.metadata))
                yield (each.time or "", each.version, name), build


def _having(builds: list[_Build], key: str, value: str) -> _Build | None:
    return next((each for each in builds if each.metadata.get(key) == value), None)
