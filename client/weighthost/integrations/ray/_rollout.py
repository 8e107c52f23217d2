"""One command's work on a name: reading a source once, staging everywhere, and promoting."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from weighthost._common import render
from weighthost._protocol.reports import VersionInfo
from weighthost._rpc.connection import OnProgress
from weighthost._source.address import is_address
from weighthost.errors import SourceError, WeightHostError
from weighthost.integrations.ray import _choice
from weighthost.integrations.ray._agent import Agent
from weighthost.integrations.ray._choice import History, content, facts
from weighthost.integrations.ray._nodes import Node, Nodes
from weighthost.integrations.ray._reports import FleetError, FleetReport
from weighthost.integrations.ray._spread import spread


class Rollout:
    """`here` is an agent in this process. It has the caller's files and credentials."""

    def __init__(self, nodes: Nodes, here: Agent, progress: OnProgress | None = None) -> None:
        self.nodes, self._here, self._progress = nodes, here, progress
        self.name: str | None = None
        self.digest: str | None = None
        self._histories: dict[Node, History] = {}
        # Each node's version with the wanted content.
        self._ready: dict[Node, VersionInfo] = {}

    def survey(self, name: str, nodes: Sequence[Node] | None = None) -> list[History]:
        self.name = name
        self.nodes.lock(name)
        self._histories |= self.nodes.each(lambda node: node.agent.history.remote(name), nodes)
        if nodes is None and not self.nodes.working:
            raise self.error("every node has failed")
        return [self._histories[node] for node in self.nodes.working]

    def history(self, node: Node) -> History:
        return self._histories.get(node, ())

    def read(self, source: str, options: Mapping[str, Any]) -> tuple[Node, VersionInfo]:
        """Stage the source on one node."""
        try:
            daemon = self._here.greet()
        except WeightHostError:
            daemon = None
        local = next((node for node in self.nodes.working if node.daemon == daemon), None)
        reader = local or self._reader_of([source, *filter(None, [options.get("weights")])])
        self._give_basis(reader)
        if local:
            answer = self._here.load(source, options, self._progress)
        else:
            answer = self.nodes.attempt({reader: reader.agent.load.remote(source, options)})[reader]
            if isinstance(answer, WeightHostError) and reader.works:
                raise type(answer)(f"on {reader}: {answer}")
        if reader.works:
            reader.note(read_source=True)
            self.survey(answer[0])
        if not reader.works:
            raise self.error("the node that read the source failed, so no node has changed")
        return reader, next(each for each in self.history(reader) if each.version == answer[1])

    def _reader_of(self, sources: Sequence[str]) -> Node:
        """A node that has these files, as this process has them if it does."""
        paths = [os.fspath(each) for each in sources if not is_address(each)]
        ours = self._here.sees(paths)
        seen = self.nodes.each(lambda node: node.agent.sees.remote(paths))
        able = [
            node
            for node, theirs in seen.items()
            if all(a is not None and b in (None, a) for a, b in zip(theirs, ours, strict=True))
        ]
        if not seen:
            raise self.error("no node works")
        if not able:
            shown = render.plain(" and ".join(paths))
            raise SourceError(
                f"there is no daemon on this machine, and no node with a daemon has {shown}"
                f"{' as it is here' if any(ours) else ''}; put it on a shared volume or in object "
                "storage, or run this on a node that has it and a daemon"
            )
        # The node that read it last time may not have to read it again.
        return max(able, key=lambda node: any(v.source == sources[0] for v in self.history(node)))

    def _give_basis(self, reader: Node) -> None:
        """Weights alone keep the current version's code and configuration, so it must have one."""
        if self.name is None or _choice.current(self.history(reader)):
            return
        leader = _choice.leading(self.history(node) for node in self.nodes.working)
        if leader and self.stage(leader, "load", ["current"], only=[reader]):
            self._switch()

    def stage(
        self,
        wanted: VersionInfo,
        verb: str,
        states: Sequence[str],
        *,
        only: Sequence[Node] | None = None,
        **placement: Any,
    ) -> bool:
        """Get the content onto each node that works, ready for a switch. False if none has it."""
        self.digest, self._ready = wanted.digest, {}
        nodes = [node for node in only or self.nodes.all if node.works]
        current: dict[Node, VersionInfo] = {}
        waiting: dict[Node, VersionInfo] = {}
        for node in self.nodes.working:
            version = _choice.held(self.history(node), content(wanted), states)
            if version and version.state == "current":
                current[node] = version
            elif version and node in nodes:
                waiting[node] = version
        held, have = self._hold(waiting), current | waiting
        self._ready = {node: have[node] for node in nodes if node in held or node in current}
        if lacking := [node for node in nodes if node.works and node not in self._ready]:
            holders = itertools.chain(held, (n for n in current if self._hold({n: current[n]})))
            holder = next(holders, None)
            if holder is None:
                return False
            self._copy(holder, have[holder], lacking, verb, placement)
        for node, version in self._ready.items():
            if node.works and version.state != "current":
                node.note(outcome="staged")
        return True

    def _hold(self, versions: Mapping[Node, VersionInfo]) -> list[Node]:
        """The nodes that could. The others can still receive the version."""
        calls = {n: n.agent.hold.remote(self.name, each.version) for n, each in versions.items()}
        answers = self.nodes.attempt(calls)
        return [node for node in versions if not isinstance(answers[node], WeightHostError)]

    def _copy(
        self,
        holder: Node,
        version: VersionInfo,
        lacking: Sequence[Node],
        verb: str,
        placement: Mapping[str, Any],
    ) -> None:
        assert self.name is not None
        metadata = {**version.metadata, _choice.KEY: {**facts(version), "verb": verb}}
        # A node without a GPU has had no choice, so its device says nothing about the others'.
        options = {
            "like_source": self.nodes.one(holder, holder.agent.has_gpu.remote()),
            **placement,
        }
        numbers = spread(self.nodes, holder, lacking, metadata, options, self._progress)
        self.survey(self.name, list(numbers))
        for node, number in numbers.items():
            made = next((each for each in self.history(node) if each.version == number), None)
            if made and content(made) == content(version):
                self._ready[node] = made
            else:
                node.fail(f"its daemon gives the digest {made and made.digest} for what arrived")

    def discard(self, node: Node, version: VersionInfo) -> None:
        if version.state == "staged":
            self.nodes.one(node, node.agent.discard.remote(self.name, [version.version]))

    def tidy(self) -> None:
        """Discard what commands that failed have left staged, and staged copies of this version."""

        def spare(node: Node) -> list[int]:
            ready = self._ready[node]
            return [
                each.version
                for each in self.history(node)
                if each.state == "staged"
                and each.version != ready.version
                and (content(each) == content(ready) or facts(each).get("verb", "stage") != "stage")
            ]

        untidy = {node: versions for node in self._ready if (versions := spare(node))}
        self.nodes.each(lambda node: node.agent.discard.remote(self.name, untidy[node]), untidy)

    def promote(self, *, keep_going: bool, wait: bool = False) -> FleetReport:
        if self.has_failures and not keep_going:
            raise self.error(
                f"{self.name} was not promoted, so every node is on the version that it had. Run "
                "this again once these are repaired, or pass --keep-going to leave them behind"
            )
        self._switch()
        if wait:
            ready, timeout = self._ready, self.nodes.timeout
            self.nodes.each(
                lambda n: n.agent.wait_for_followers.remote(self.name, ready[n].version, timeout),
                ready,
            )
        level = "the other nodes are on the new version. Run this again to bring these level"
        return self.finish(level, keep_going=keep_going)

    def _switch(self) -> None:
        moving = {node: each for node, each in self._ready.items() if each.state != "current"}

        def switch(node: Node) -> Any:
            version = moving[node]
            return node.agent.switch.remote(
                self.name, version.version, back=version.state != "staged"
            )

        for node in self.nodes.each(switch, moving):
            node.note(outcome="promoted")

    @property
    def has_failures(self) -> bool:
        return any(node.report.outcome == "failed" for node in self.nodes.all)

    def report(self) -> FleetReport:
        self.nodes.each(lambda node: node.agent.let_go.remote())
        for node, held in self.nodes.each(lambda n: n.agent.versions.remote(self.name)).items():
            node.note(versions=held)
        reports = tuple(node.report for node in self.nodes.all)
        return FleetReport(name=self.name, digest=self.digest, nodes=reports)

    def finish(self, otherwise: str, *, keep_going: bool) -> FleetReport:
        """The report or, if nodes have failed, an error that says `otherwise`."""
        report = self.report()
        if report.failed and not (keep_going and self.nodes.working):
            raise _error(otherwise if self.nodes.working else "every node has failed", report)
        return report

    def error(self, outcome: str) -> FleetError:
        return _error(outcome, self.report())


def _error(outcome: str, report: FleetReport) -> FleetError:
    lines = "".join(f"\n  {node.node}: {node.reason}" for node in report.failed)
    return FleetError(f"{outcome}:{lines}", report)
