"""A cluster's nodes for one command: calling their agents, and noting which have failed."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from weighthost._common import render
from weighthost._common.closing import Closing
from weighthost._rpc.deadline import Deadline
from weighthost.errors import ModelInUseError, ModelNotFoundError, WeightHostError
from weighthost.integrations.ray._agent import Agent
from weighthost.integrations.ray._reports import NodeReport

# A node's calls at once: those that move bytes, one other, and a ping.
MOST_TRANSFERS = 4
_THREADS = MOST_TRANSFERS + 2

_TICK_SECONDS = 0.5

# An agent is silent until Ray has started its process, which is slow on a busy node.
_START_SECONDS = 30.0

# The resource that Ray gives its head node.
_HEAD = "node:__internal_head__"


@dataclasses.dataclass(eq=False)
class Node:
    report: NodeReport
    agent: Any = None
    # The id of its daemon.
    daemon: str | None = None

    def __str__(self) -> str:
        return self.report.node

    @property
    def works(self) -> bool:
        return self.report.outcome not in ("failed", "skipped")

    def note(self, **facts: Any) -> None:
        self.report = dataclasses.replace(self.report, **facts)

    def fail(self, reason: str) -> None:
        if self.works:
            self.note(outcome="failed", reason=render.plain(reason))
            ray.kill(self.agent)  # Its daemon then frees what it was filling.


class _Lock:
    """An actor with a name. Ray frees the name when the command ends, however it ends."""


class Nodes(Closing):
    """Starts an agent on each node. `timeout` is how long a node may stay silent."""

    def __init__(self, socket: str | None, timeout: float) -> None:
        self.timeout = timeout
        self._locks: dict[str, Any] = {}
        self.all = _listed()
        try:
            for node in self.working:
                start: Any = ray.remote(Agent).options
                placed = start(max_concurrency=_THREADS, **_on(node.report.id))
                node.agent = placed.remote(socket)
            self.timeout = max(timeout, _START_SECONDS)
            self._greet()
            self.timeout = timeout
        except BaseException:
            self.close()
            raise

    def _greet(self) -> None:
        first: dict[str, Node] = {}
        for node, daemon in self.each(lambda node: node.agent.greet.remote()).items():
            node.daemon = daemon
            if daemon is None:
                node.note(outcome="skipped", reason="it has no daemon")
            elif first.setdefault(daemon, node) is not node:
                node.note(outcome="skipped", reason=f"it shares the daemon of {first[daemon]}")
        for node in self.all:  # Ray tells only in words why it could not start an actor.
            if "No module named 'weighthost'" in (node.report.reason or ""):
                node.note(outcome="skipped", reason="weighthost is not installed there")
        if all(node.report.outcome == "skipped" for node in self.all):
            raise ModelNotFoundError(
                f"none of the Ray cluster's {len(self.all)} node(s) has a daemon; start "
                "`weighthostd` on each, and name its socket with --socket or in the node's "
                "WEIGHTHOST_SOCKET"
            )

    @property
    def working(self) -> list[Node]:
        return [node for node in self.all if node.works]

    def each(
        self, call: Callable[[Node], Any], nodes: Iterable[Node] | None = None
    ) -> dict[Node, Any]:
        """The answers of the nodes that work. The others have failed from now on."""
        asked = [node for node in (self.all if nodes is None else nodes) if node.works]
        answers = self.attempt({node: call(node) for node in asked})
        for node, answer in answers.items():
            if isinstance(answer, WeightHostError):
                node.fail(str(answer))
        return {node: answers[node] for node in asked if node.works}

    def one(self, node: Node, call: Any) -> Any:
        """The answer to one call of the node's agent, or None if the node has failed."""
        return self.each(lambda _: call, [node]).get(node)

    def attempt(self, calls: Mapping[Node, Any]) -> dict[Node, Any]:
        """Each call's answer or error. A call may take any time, while its node answers pings."""
        pending = {call: node for node, call in calls.items()}
        answers: dict[Node, Any] = {}
        pings: dict[Node, tuple[Any, float]] = {}
        while pending:
            done, _ = ray.wait(list(pending), num_returns=len(pending), timeout=_TICK_SECONDS)
            for call in done:
                node = pending.pop(call)
                answers[node] = outcome(call, node)
            for call, node in list(pending.items()):
                if node not in pings or ray.wait([pings[node][0]], timeout=0)[0]:
                    pings[node] = node.agent.ping.remote(), time.monotonic()
                elif time.monotonic() - pings[node][1] > self.timeout:
                    answers[pending.pop(call)] = WeightHostError(self.silence)
                    node.fail(self.silence)
        return answers

    @property
    def silence(self) -> str:
        return f"it did not answer for {self.timeout:g} s"

    def lock(self, name: str) -> None:
        """Two commands that promoted at once could leave the nodes on different versions."""
        if name in self._locks:
            return
        # On any other node, the lock would end if that node died.
        head = next(n["NodeID"] for n in ray.nodes() if n["Alive"] and _HEAD in n["Resources"])
        start: Any = ray.remote(_Lock).options

        def take() -> Any:
            try:
                return start(name=name, namespace="weighthost", **_on(head)).remote()
            except ValueError:
                raise ModelInUseError("wait for it to end, or interrupt it") from None

        busy = f"another fleet command has been at work on {name} for {self.timeout:g} s"
        self._locks[name] = Deadline(self.timeout).retry(
            take, on=ModelInUseError, pause=_TICK_SECONDS, gave_up=busy
        )

    def close(self) -> None:
        for actor in [*(node.agent for node in self.all), *self._locks.values()]:
            with contextlib.suppress(RayError):
                if actor is not None:
                    ray.kill(actor)


def outcome(call: Any, node: Node) -> Any:
    """A finished call's answer, or its error. If the agent has gone, its node has failed."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        cause = error.cause
        return cause if isinstance(cause, WeightHostError) else WeightHostError(_gist(cause))
    except RayError as error:
        node.fail(f"Ray has lost it: {_gist(error)}")
        return WeightHostError(_gist(error))


def _gist(error: BaseException) -> str:
    """Ray's messages run to pages, and end with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    lacking = [line for line in lines if "No module named" in line]
    return f"{type(error).__name__}: {(lacking or lines or [''])[-1]}"


def _on(node_id: str) -> dict[str, Any]:
    """An agent takes no resources, so it starts on a full node too."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, False)}


def _listed() -> list[Node]:
    """Ray goes on listing nodes that have left. One that has come back is not mentioned twice."""

    def place(node: Mapping[str, Any]) -> tuple[str, str]:
        return node["NodeManagerHostname"], node["NodeManagerAddress"]

    known = sorted(ray.nodes(), key=lambda node: (place(node), node["NodeID"]))
    alive = [node for node in known if node["Alive"]]
    taken = set(map(place, alive))
    listed = alive + list({place(n): n for n in known if place(n) not in taken}.values())
    hostnames, places = Counter(place(n)[0] for n in listed), Counter(map(place, listed))
    nodes = []
    for each in listed:
        hostname, address = map(render.plain, place(each))
        further = address if places[place(each)] == 1 else each["NodeID"][:8]
        report = NodeReport(
            node=hostname if hostnames[place(each)[0]] == 1 else f"{hostname}/{further}",
            hostname=hostname,
            address=address,
            id=each["NodeID"],
            outcome="unchanged" if each["Alive"] else "skipped",
            reason=None if each["Alive"] else "it has left the cluster, or is dead",
        )
        nodes.append(Node(report))
    return nodes
