"""Bringing nodes level between commands: those that were down, and those that join later.

Each promotion leaves a `Target` in the cluster's key-value store. One detached actor, the keeper,
compares the targets with the cluster's nodes. It keeps no agents between its looks, since Ray's
autoscaler would take a node with an actor for busy.
"""

import dataclasses
import json
import logging
import random
import threading
import time
from collections.abc import Collection, Sequence

from ray.experimental import internal_kv

from weighthost._protocol.reports import VersionInfo
from weighthost.errors import WeightHostError
from weighthost.integrations.ray._choice import FORWARD, Content, content, facts
from weighthost.integrations.ray._nodes import KEEPER, NAMESPACE, Node, Nodes, listed, on
from weighthost.integrations.ray._rollout import Rollout

log = logging.getLogger(__name__)

# The pause between looks at nodes that are behind doubles from the first of these to the second.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 30
# Every node is looked at this often, for a daemon that has restarted. The pause for a node without
# a daemon grows to this too. It is longer than the autoscaler lets a node be idle.
_SWEEP_SECONDS = 600

# How many level nodes are asked for the version. Each look takes others.
_HOLDERS = 3


@dataclasses.dataclass(frozen=True)
class Target:
    """What a fleet last promoted. `level` has, by node, the id of each daemon that got it."""

    name: str
    digest: str | None
    files_digest: str | None
    verb: str
    devices: Sequence[str]
    socket: str | None
    timeout: float
    level: dict[str, str | None]

    def save(self, nodes: Nodes, level: Sequence[Node]) -> None:
        """Count these nodes as level too, unless they have failed or were missed."""
        alive = _alive()
        known = {each: daemon for each, daemon in self.level.items() if each in alive}
        for node in level:
            report = nodes.by_daemon.get(node.daemon, node).report
            if report.outcome != "failed" and not report.missed:
                known[node.report.id] = node.daemon
        text = json.dumps(dataclasses.asdict(self) | {"level": known})
        internal_kv._internal_kv_put(self.name, text, namespace=NAMESPACE)


def _targets() -> list[Target]:
    names = sorted(internal_kv._internal_kv_list("", namespace=NAMESPACE))
    texts = (internal_kv._internal_kv_get(name, namespace=NAMESPACE) for name in names)
    return [Target(**json.loads(text)) for text in texts if text]


def _alive() -> set[str]:
    return {node.report.id for node in listed() if node.works}


def forget(name: str) -> None:
    internal_kv._internal_kv_del(name, namespace=NAMESPACE)


def switch_and_keep(rollout: Rollout, version: VersionInfo, verb: str) -> None:
    """Promote what is staged. If the command ends half way through, the keeper does the rest."""
    nodes = rollout.nodes
    homes = [node for node in nodes.all if node.agent and node.report.outcome != "failed"]
    if not (homes and rollout.name):
        return
    home = max(homes, key=lambda node: node.is_head)
    lasting = {"lifetime": "detached", "max_restarts": -1, "get_if_exists": True}
    on(home, _Keeper, soft=True, name=KEEPER, namespace=NAMESPACE, **lasting).remote()
    devices = facts(version).get("device", ())
    target = Target(
        rollout.name, *content(version), verb, devices, rollout.socket, nodes.timeout, level={}
    )
    target.save(nodes, [])
    rollout.switch()
    target.save(nodes, nodes.all)


class _Keeper:
    def __init__(self) -> None:
        threading.Thread(target=self._keep, daemon=True).start()

    def _keep(self) -> None:
        seen, pause, due, sweep = None, _FIRST_PAUSE_SECONDS, 0.0, time.monotonic() + _SWEEP_SECONDS
        while True:
            time.sleep(_FIRST_PAUSE_SECONDS)
            try:
                now, alive, targets = time.monotonic(), _alive(), _targets()
                if (alive, targets) != seen:
                    seen, pause, due = (alive, targets), _FIRST_PAUSE_SECONDS, now
                if now >= sweep:
                    sweep = now + _SWEEP_SECONDS
                    _look_at(alive, targets)
                elif now >= due:
                    behind = {each for target in targets for each in alive - target.level.keys()}
                    has_daemons = _look_at(behind, targets)
                    pause = min(
                        2 * pause, _LONGEST_PAUSE_SECONDS if has_daemons else _SWEEP_SECONDS
                    )
                    due = time.monotonic() + pause
            except Exception:
                log.exception("cannot look at the fleet's nodes")


def _look_at(ids: Collection[str], targets: Sequence[Target]) -> bool:
    """Bring these nodes level where that can be done. Returns whether any has had a daemon."""
    has_daemons = False
    for socket in {target.socket for target in targets}:
        own = [target for target in targets if target.socket == socket]
        with Nodes(socket, own[0].timeout, ids) as nodes:
            daemons = {node.report.id: node.daemon for node in nodes.all if node.daemon}
            has_daemons |= any(node.report.outcome != "skipped" for node in nodes.all)
        for target in own:
            late = {each for each, daemon in daemons.items() if target.level.get(each) != daemon}
            if late:
                _catch_up(target, late)
    return has_daemons


def _catch_up(target: Target, late: set[str]) -> None:
    level = [each for each in _alive() - late if target.level.get(each)]
    holders = random.sample(level, min(_HOLDERS, len(level)))
    with Nodes(target.socket, target.timeout, [*late, *holders]) as nodes:
        if not nodes.try_lock(target.name) or target not in _targets():
            return  # A command is at work, or has been.
        behind = [node for node in nodes.all if node.report.id in late]
        served = {nodes.by_daemon[node.daemon] for node in behind if node.daemon}
        rollout = Rollout(nodes, target.socket, None, target.name)
        wanted = Content(target.digest, target.files_digest)
        try:
            rollout.stage(wanted, target.verb, FORWARD, [*served], devices=target.devices)
            rollout.switch()
            target.save(nodes, behind)
            rollout.finish(f"these nodes are still behind on {target.name}", keep_going=False)
        except WeightHostError as error:
            log.warning("%s", error)
