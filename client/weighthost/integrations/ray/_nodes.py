"""A cluster's nodes for one command: calling their agents, and noting which have failed."""

import contextlib
import dataclasses
import importlib.util
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from weighthost._common import render
from weighthost._common.closing import Closing
from weighthost._protocol.reports import VersionInfo
from weighthost._rpc.deadline import Deadline
from weighthost.errors import ModelInUseError, WeightHostError
from weighthost.integrations.ray._agent import Agent
from weighthost.integrations.ray._reports import NodeReport

# How many of Ray's objects are on their way at once, so no object store ever holds the model.
MOST_TRANSFERS = 4

# Of the locks, the keeper and its records.
NAMESPACE = "weighthost"
# No model has this name, so no lock has it.
KEEPER = "@keeper"

_TICK_SECONDS = 0.5

# Such a node is gone for good.
_REMOVED = NodeDeathInfo.AUTOSCALER_DRAIN_IDLE, NodeDeathInfo.AUTOSCALER_DRAIN_PREEMPTED


@dataclasses.dataclass(eq=False)
class Node:
    report: NodeReport
    is_head: bool
    agent: Any = None
    daemon: str | None = None
    history: Sequence[VersionInfo] = ()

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
            if self.agent:
                ray.kill(self.agent)  # Its daemon then frees what it was filling.

    def skip(self, reason: str) -> None:
        self.note(outcome="skipped", reason=reason, missed=not (self.is_head or self.daemon))


class _Lock:
    """An actor with a name. Ray frees the name when the command ends, however it ends."""


class Nodes(Closing):
    """Starts an agent on each node, or `only` on those with these ids. `timeout` is
    how long a node may stay silent.

    Calls return the answers of the nodes that work. The others have failed from then on.
    """

    def __init__(
        self, socket: str | None, timeout: float, only: Collection[str] | None = None
    ) -> None:
        self.all = [node for node in listed() if only is None or node.report.id in only]
        self.by_daemon: dict[str | None, Node] = {}
        self._lock = None
        try:
            # A node is silent until Ray has started a process there, which is slow if it is busy.
            self.timeout = max(timeout, 30.0)
            self._start_agents(socket)
            self._greet()
            self.timeout = timeout
        except BaseException:
            self.close()
            raise

    def _start_agents(self, socket: str | None) -> None:
        def is_installed() -> bool:
            """Ray sends a nested function's code along, so this runs without weighthost."""
            return importlib.util.find_spec("weighthost") is not None

        probes = {node: on(node, is_installed, max_retries=0).remote() for node in self.working}
        for node, has_weighthost in self.collect(probes).items():
            if has_weighthost:
                # Beside the transfers, an agent has one other call and a ping.
                node.agent = on(node, Agent, max_concurrency=MOST_TRANSFERS + 2).remote(socket)
            else:
                node.skip("weighthost is not installed there")

    def _greet(self) -> None:
        for node, daemon in self.ask(self.all, "greet").items():
            node.daemon = daemon
            if daemon is None:
                node.skip("it has no daemon")
            elif self.by_daemon.setdefault(daemon, node) is not node:
                node.skip(f"it shares the daemon of {self.by_daemon[daemon]}")

    @property
    def working(self) -> list[Node]:
        return [node for node in self.all if node.works]

    def ask(self, nodes: Iterable[Node], method: str, *args: Any, **kwargs: Any) -> dict[Node, Any]:
        """Call a method of these nodes' agents."""
        asked = [node for node in nodes if node.works]
        return self.wait({n: getattr(n.agent, method).remote(*args, **kwargs) for n in asked})

    def one(self, node: Node, method: str, *args: Any, **kwargs: Any) -> Any:
        """One agent's answer, or None if its node has failed."""
        return self.ask([node], method, *args, **kwargs).get(node)

    def wait(self, calls: Mapping[Node, Any]) -> dict[Node, Any]:
        """Each call may take any time, while its node answers pings."""
        while late := _late(calls, _TICK_SECONDS):
            self.collect({node: node.agent.ping.remote() for node in late})
        return self.collect(calls)

    def collect(self, calls: Mapping[Node, Any]) -> dict[Node, Any]:
        """Each call must end within the timeout."""
        for node in _late(calls, self.timeout):
            node.fail(f"it did not answer for {self.timeout:g} s")
        answers = {}
        for node, call in calls.items():
            try:
                if node.works:
                    answers[node] = ray.get(call)
            except RayTaskError as error:
                cause = error.cause
                node.fail(str(cause) if isinstance(cause, WeightHostError) else _gist(cause))
            except RayError as error:
                node.fail(f"Ray has lost it: {_gist(error)}")
        return answers

    def lock(self, name: str) -> None:
        """Two commands that promoted at once could leave the nodes on different versions."""
        if self.try_lock(name):
            return
        # The keeper may be in a long copy. It starts again, and then waits for its turn.
        with contextlib.suppress(ValueError):
            ray.kill(ray.get_actor(KEEPER, NAMESPACE), no_restart=False)

        def take() -> None:
            if not self.try_lock(name):
                raise ModelInUseError("wait for it to end, or interrupt it")

        busy = f"another fleet command has been at work on {name} for {self.timeout:g} s"
        Deadline(self.timeout).retry(take, on=ModelInUseError, pause=_TICK_SECONDS, gave_up=busy)

    def try_lock(self, name: str) -> bool:
        if self._lock is None:
            # On any other node than the head, the lock would end if that node died.
            head = next(node for node in listed() if node.is_head and node.works)
            with contextlib.suppress(ValueError):
                self._lock = on(head, _Lock, name=name, namespace=NAMESPACE).remote()
        return self._lock is not None

    def close(self) -> None:
        for actor in [*(node.agent for node in self.all), self._lock]:
            with contextlib.suppress(RayError):
                if actor is not None:
                    ray.kill(actor)


def _late(calls: Mapping[Node, Any], seconds: float) -> list[Node]:
    """Wait so long for the calls, and return the nodes that work and have not answered."""
    nodes = {call: node for node, call in calls.items() if node.works}
    timeout = None if seconds == math.inf else seconds
    _, running = ray.wait(list(nodes), num_returns=len(nodes), timeout=timeout)
    return [nodes[call] for call in running]


def _gist(error: BaseException) -> str:
    """Ray's messages run to pages, and end with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1] if lines else ''}"


def on(node: Node, work: Any, *, soft: bool = False, **options: Any) -> Any:
    """An actor or a task. It takes no resources, so it starts on a full node too."""
    there = NodeAffinitySchedulingStrategy(node.report.id, soft=soft)
    remote: Any = ray.remote(work)
    return remote.options(num_cpus=0, scheduling_strategy=there, **options)


def listed() -> list[Node]:
    """Ray goes on listing nodes that have left. One that has come back is not mentioned twice."""
    places: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for each in sorted(ray.nodes(), key=lambda node: node["NodeID"]):
        place = render.plain(each["NodeManagerHostname"]), each["NodeManagerAddress"]
        if each["Alive"] or each["DeathReason"] not in _REMOVED:
            places.setdefault(place, []).append(each)
    for place, known in places.items():
        places[place] = [each for each in known if each["Alive"]] or known[:1]
    hostnames = Counter(hostname for (hostname, _), known in places.items() for _ in known)

    def name(hostname: str, address: str, node_id: str) -> str:
        if hostnames[hostname] == 1:
            return hostname
        return f"{hostname}/{address if len(places[hostname, address]) == 1 else node_id[:8]}"

    return [
        Node(
            NodeReport(
                node=name(hostname, address, each["NodeID"]),
                hostname=hostname,
                address=address,
                id=each["NodeID"],
                outcome="unchanged" if each["Alive"] else "skipped",
                reason=None if each["Alive"] else "it has left the cluster, or is dead",
                missed=not each["Alive"],
            ),
            is_head="node:__internal_head__" in each["Resources"],
        )
        for (hostname, address), known in sorted(places.items())
        for each in known
    ]
