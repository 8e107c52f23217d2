"""One command's work on a name: reading a source once, staging everywhere, and promoting."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from weighthost._common import render
from weighthost._protocol.names import pack_metadata
from weighthost._protocol.reports import VersionInfo
from weighthost._publish.transfer.description import CHUNK_BYTES, Chunk, size_of
from weighthost._rpc.connection import OnProgress
from weighthost._source.address import is_address
from weighthost.errors import ModelNotFoundError, SourceError, WeightHostError
from weighthost.integrations.ray import _choice
from weighthost.integrations.ray._agent import LABEL, Agent
from weighthost.integrations.ray._nodes import MOST_TRANSFERS, Node, Nodes
from weighthost.integrations.ray._reports import FleetError, FleetReport

# One of Ray's objects. The command makes one call for each object and node.
_OBJECT_BYTES = 4 * CHUNK_BYTES


@dataclasses.dataclass
class Rollout:
    nodes: Nodes
    socket: str | None
    progress: OnProgress | None
    name: str | None = None
    digest: str | None = None

    def survey(self, name: str) -> list[_choice.History]:
        self.name = name
        self.nodes.lock(name)
        for node, history in self.nodes.ask(self.nodes.all, "history", name).items():
            node.history = history
        if not self.nodes.working:
            raise self.error("every node has failed")
        return [node.history for node in self.nodes.working]

    def read(self, source: str, options: Mapping[str, Any]) -> tuple[Node, VersionInfo]:
        """Stage the source on one node. This process has the caller's files and credentials."""
        here, local = Agent(self.socket), None
        with contextlib.suppress(WeightHostError):
            local = self.nodes.by_daemon.get(here.greet())
        reader = local if local and local.works else self._reader_of(here, source, options)
        # Weights alone keep the current version's code and configuration, so it must have one.
        leader = _choice.leading(node.history for node in self.nodes.working)
        if leader and not _choice.current(reader.history):
            with contextlib.suppress(ModelNotFoundError, FleetError):
                self.stage(_choice.content(leader), "load", ["current"], only=[reader])
            self.switch()
        if reader is local:
            loaded = here.load(source, progress=self.progress, **options)
        else:
            loaded = self.nodes.one(reader, "load", source, **options)
        if isinstance(loaded, WeightHostError):
            raise loaded if reader is local else type(loaded)(f"on {reader}: {loaded}")
        if reader.works:
            reader.note(read_source=True)
            self.survey(loaded.name)
        if not reader.works:
            raise self.error("the node that read the source failed, so no node has changed")
        return reader, next(each for each in reader.history if each.version == loaded.version)

    def _reader_of(self, here: Agent, source: str, options: Mapping[str, Any]) -> Node:
        """A node that has the source's files, with the same content as here if they are here."""
        # The choices within a folder are for the weights, if those are given apart.
        choices = {source: (None, None)}
        choices[options.get("weights", source)] = options.get("variant"), options.get("subfolder")
        paths = [each for each in choices if not is_address(each)]
        ours = {path: here.digest_of(path, *choices[path]) for path in paths if here.has([path])}
        able = [node for node, has in self.nodes.ask(self.nodes.all, "has", paths).items() if has]
        # The node that read it last time may not have to read it again.
        able.sort(key=lambda node: not any(each.source == source for each in node.history))
        for node in able:
            if all(self.nodes.one(node, "digest_of", p, *choices[p]) == ours[p] for p in ours):
                return node
        if not self.nodes.working:
            raise self.error("every node has failed")
        shown = render.plain(" and ".join(paths))
        raise SourceError(
            f"there is no daemon on this machine, and no node with a daemon has {shown}"
            f"{' as it is here' if ours else ''}; put it on a shared volume or in object "
            "storage, or run this on a node that has it and a daemon"
        )

    def stage(
        self,
        wanted: _choice.Content,
        verb: str,
        states: Sequence[str],
        only: Sequence[Node] | None = None,
        **placement: Any,
    ) -> None:
        """Ready the content for a switch, on each node or `only` these. Raises if none has it."""
        self.digest, targets = wanted.digest, self.nodes.all if only is None else only
        found = self.nodes.ask(self.nodes.all, "find", self.name, wanted, states)
        ready = {node: version for node, version in found.items() if version}
        if lacking := [node for node in targets if node.works and node not in ready]:
            # A version that is not current is on its devices already.
            for holder in sorted(ready, key=lambda node: ready[node].state == "current"):
                if description := self.nodes.one(holder, "hold"):
                    break
            else:
                absent = f"no node has {self.name}@{render.digest(self.digest)} staged or current"
                if self.has_failures:
                    raise self.error(f"{absent}, and these have failed")
                raise ModelNotFoundError(f"{absent}; load it, or go back to it with a rollback")
            marked = {**_choice.facts(ready[holder]), "verb": verb}
            metadata = pack_metadata({**ready[holder].metadata, _choice.KEY: marked})
            description = dataclasses.replace(description, metadata=metadata)
            # A node without a GPU has had no choice, so its device says nothing about the others'.
            placement["like_source"] = self.nodes.one(holder, "has_gpu")
            label = f"{LABEL}, from {holder}"
            self.nodes.ask(lacking, "expect", ray.put(description), label, placement)
            for shard, described in enumerate(description.shards):
                self._copy(holder, lacking, shard, described.chunks)
            ready |= self.nodes.ask(lacking, "accept")
        for node in targets:
            if node.works and ready[node].state != "current":
                node.note(outcome="staged")
        self.nodes.ask(targets, "tidy")

    def _copy(
        self, holder: Node, others: Sequence[Node], shard: int, parts: Sequence[Sequence[Chunk]]
    ) -> None:
        """Send each of the others the parts of this shard that it lacks."""
        nodes = self.nodes

        def send(chunks: list[Chunk]) -> dict[Node, int]:
            """Ray fetches an object from any node that has it, so it spreads as in a tree."""
            takers = [node for node in lacking if node.works and chunks[0].part in lacking[node]]
            data = holder.agent.read.remote(shard, chunks) if takers else None
            received: dict[Node, int] = {}
            while takers and holder.works:
                width = len(received) + 2
                level, takers = takers[:width], takers[width:]
                received |= nodes.collect({node: node.agent.write.remote(data) for node in level})
                if not all(node.works for node in level):
                    nodes.one(holder, "ping")  # The fault may be the holder's.
            return received

        asked = set().union(*nodes.ask(others, "begin", shard).values())
        digests = nodes.one(holder, "digests", shard, sorted(asked))
        lacking = nodes.ask(others, "reserve", digests) if holder.works else {}
        sent = sorted(set().union(*lacking.values()))
        coming = holder.agent.checksums.remote(shard, sent)
        done, total = 0, sum(size_of(parts[part]) for each in lacking.values() for part in each)
        objects: dict[tuple[int, int], list[Chunk]] = {}
        for part in sent:
            for chunk in parts[part]:
                objects.setdefault((part, chunk.offset // _OBJECT_BYTES), []).append(chunk)
        with ThreadPoolExecutor(MOST_TRANSFERS) as pool:
            for received in pool.map(send, objects.values()):
                for node, size in received.items():
                    node.note(received_bytes=node.report.received_bytes + size)
                    done += size
                if self.progress:
                    self.progress(done, total)
        checksums = nodes.wait({holder: coming}).get(holder)
        if not holder.works:
            for node in others:
                node.fail("")
                node.note(reason=f"it was to get the version from {holder}, which failed")
        nodes.ask(others, "finish", checksums)

    def switch(self) -> None:
        staged = [node for node in self.nodes.all if node.report.outcome == "staged"]
        for node in self.nodes.ask(staged, "switch"):
            node.note(outcome="promoted")

    @property
    def has_failures(self) -> bool:
        return any(node.report.outcome == "failed" for node in self.nodes.all)

    def report(self) -> FleetReport:
        for node, held in self.nodes.ask(self.nodes.all, "versions", self.name).items():
            node.note(versions=held)
        reports = tuple(node.report for node in self.nodes.all)
        return FleetReport(name=self.name, digest=self.digest, nodes=reports)

    def finish(self, otherwise: str, *, keep_going: bool) -> FleetReport:
        """The report or, if nodes have failed, an error that says `otherwise`."""
        report = self.report()
        if report.failed and not (keep_going and self.nodes.working):
            raise self.error(otherwise if self.nodes.working else "every node has failed")
        return report

    def error(self, outcome: str) -> FleetError:
        report = self.report()
        lines = "".join(f"\n  {node.node}: {node.reason}" for node in report.failed)
        return FleetError(f"{outcome}:{lines}", report)
