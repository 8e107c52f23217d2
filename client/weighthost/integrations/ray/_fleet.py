"""A fleet's verbs."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from weighthost._common import arguments, render
from weighthost._common.closing import Closing
from weighthost._protocol.names import check_name
from weighthost._rpc.connection import OnProgress
from weighthost._source.address import is_address, shown
from weighthost._source.request import checked_options
from weighthost._transport.address import StrPath
from weighthost.errors import (
    DaemonUnavailableError,
    ModelNotFoundError,
    NameConflictError,
    UsageError,
    WeightHostError,
)
from weighthost.integrations.ray import _choice
from weighthost.integrations.ray._choice import ANY, FORWARD, content, facts, split_digest
from weighthost.integrations.ray._reports import FleetError, FleetReport

if TYPE_CHECKING:
    from weighthost._protocol.reports import VersionInfo
    from weighthost.integrations.ray._nodes import Node
    from weighthost.integrations.ray._rollout import Rollout


class Fleet(Closing):
    """The daemons on the nodes of a Ray cluster.

    >>> with Fleet() as fleet:
    ...     fleet.load("s3://models/policy.safetensors", "policy")

    `address` is as for `ray.init`: by default RAY_ADDRESS, or else the cluster that this machine
    belongs to. A process that is connected to Ray already uses that cluster. `socket` is the
    daemon's on every node; by default each node has its own. A node fails once it has been silent
    for `timeout` seconds.

    If a node fails, a verb raises FleetError. Before promotion, every node then keeps its version.
    With `keep_going` the other nodes go on, and the report's `failed` names those left behind.
    Those catch up by themselves, and so do the report's `missed` nodes and any that join later.
    """

    def __init__(
        self, address: str | None = None, *, socket: StrPath | None = None, timeout: float = 60
    ) -> None:
        arguments.check(socket=socket, timeout=timeout, address=address)
        if timeout is None or not timeout > 0:
            raise UsageError(f"a fleet's timeout must be more than 0 seconds, not {timeout}")
        self._address, self._timeout = address, timeout
        self._socket = None if socket is None else os.path.abspath(os.fsdecode(socket))
        self._owned = contextlib.ExitStack()

    def load(
        self,
        source: StrPath,
        name: str | None = None,
        *,
        device: str | Iterable[str] = (),
        weights: StrPath | None = None,
        dtype: object = None,
        pin: bool | None = None,
        key: str | None = None,
        variant: str | None = None,
        subfolder: str | None = None,
        stage: bool = False,
        metadata: Mapping[str, Any] | None = None,
        keep_going: bool = False,
        progress: OnProgress | None = None,
    ) -> FleetReport:
        """Read the source on one node, stage it on all, and then promote it, unless `stage`.

        The options are those of `Client.load`. A node that has the version is sent nothing.
        """
        arguments.check(weights=weights, pin=pin, stage=stage, keep_going=keep_going)
        arguments.check(variant=variant, subfolder=subfolder, progress=progress)
        devices, converted, _ = checked_options(name, device, dtype, key, metadata)
        given = {
            "device": [*devices],
            "weights": weights and _anywhere(weights),
            "dtype": converted,
            "key": key,
            "variant": variant,
            "subfolder": subfolder,
        }
        options = {option: value for option, value in given.items() if value not in (None, [])}
        source, verb = _anywhere(source), "stage" if stage else "load"
        with self._rollout(progress) as rollout:
            if name is not None:
                rollout.survey(name)
            marked = _marked(metadata, verb, source, options)
            reader, version = rollout.read(
                source, {**options, "name": name, "pin": pin, "metadata": marked}
            )
            # As on one machine, other weights take a name in use only if the name is given.
            serving = [_choice.current(node.history) for node in rollout.nodes.working]
            contents = {content(each) for each in serving if each}
            if name is None and not stage and contents and content(version) not in contents:
                _discard(rollout, reader, version, verb)
                raise NameConflictError(
                    f"cannot load {shown(source)}: the name {rollout.name} is in use for other "
                    f"weights; pass `--name {rollout.name}` to make this its next version, or "
                    "choose another name"
                )
            rollout.stage(content(version), verb, FORWARD, devices=devices, pin=pin)
            if stage:
                return rollout.finish("the other nodes have staged it", keep_going=keep_going)
            return _promote(rollout, version, verb, keep_going=keep_going)

    def list(self, name: str | None = None) -> FleetReport:
        """Every node's versions, or those of one name. Nodes that fail are in the report."""
        if name is not None:
            check_name(name)
        with self._rollout() as rollout:
            rollout.name = name
            return rollout.report()

    def promote(
        self,
        name: str,
        *,
        wait: bool = False,
        keep_going: bool = False,
        progress: OnProgress | None = None,
    ) -> FleetReport:
        """Make the newest staged version, or `name@DIGEST`, current on every node.

        Nodes that lack it get it first. With nothing staged, every node gets what most of them
        have. With `wait`, a node fails unless its followers have updated within the timeout.
        """
        arguments.check(wait=wait, keep_going=keep_going, progress=progress)
        name, digest = split_digest(name)
        with self._rollout(progress) as rollout:
            version = _choice.to_promote(name, rollout.survey(name), digest)
            rollout.stage(content(version), "promote", FORWARD)
            return _promote(rollout, version, "promote", keep_going=keep_going, wait=wait)

    def rollback(
        self, name: str, *, keep_going: bool = False, progress: OnProgress | None = None
    ) -> FleetReport:
        """Put every node on the version before the current one, or on `name@DIGEST`.

        If no node can get at it any more, its source is read again, and must have the same digest.
        Repeating a rollback only brings nodes level: to go further back, give the digest.
        """
        arguments.check(keep_going=keep_going, progress=progress)
        name, digest = split_digest(name)
        with self._rollout(progress) as rollout:
            version = _choice.to_roll_back(name, rollout.survey(name), digest)
            try:
                rollout.stage(content(version), "rollback", ANY)
            except (ModelNotFoundError, FleetError):
                version = _read_again(rollout, name, version)
                rollout.stage(content(version), "rollback", ANY)
            return _promote(rollout, version, "rollback", keep_going=keep_going)

    def unload(self, name: str, *, force: bool = False, keep_going: bool = False) -> FleetReport:
        """Take `name` out of every node's catalog, or with `name@DIGEST` that staged version.

        Without `force`, a node on which it is in use fails, before any node has unloaded it.
        """
        arguments.check(force=force, keep_going=keep_going)
        name, digest = split_digest(name)
        with self._rollout() as rollout:
            from weighthost.integrations.ray import _keeper

            histories, nodes = rollout.survey(name), rollout.nodes
            if digest:
                rollout.digest = _choice.by_digest(name, digest, histories).digest
            doomed = {}
            for node, held in nodes.ask(nodes.all, "versions", name).items():
                if digest:
                    held = [v for v in held if (v.digest, v.state) == (rollout.digest, "staged")]
                clients = sum(each.clients for each in held)
                if clients and not force:
                    node.fail(
                        f"{name} is in use by {clients} client(s); stop them, or pass --force"
                    )
                elif held:
                    doomed[node] = [f"{name}@{each.version}" for each in held] if digest else [name]
            if rollout.has_failures and not keep_going:
                raise rollout.error(
                    f"no node has unloaded {name}. Pass --keep-going to leave these nodes out"
                )
            if not digest:
                _keeper.forget(name)
            if not (doomed or rollout.has_failures):
                raise ModelNotFoundError(
                    f"no node has {'that version staged' if digest else name}; "
                    "`weightctl fleet list` shows what they have"
                )
            for node in nodes.wait({n: n.agent.unload.remote(doomed[n], force) for n in doomed}):
                node.note(outcome="unloaded")
            return rollout.finish("the other nodes have unloaded it", keep_going=keep_going)

    @contextlib.contextmanager
    def _rollout(self, progress: OnProgress | None = None) -> Iterator[Rollout]:
        """Each verb looks for the nodes anew, since some may have come or gone."""
        self._connect()
        from weighthost.integrations.ray._nodes import Nodes
        from weighthost.integrations.ray._rollout import Rollout

        with Nodes(self._socket, self._timeout) as nodes:
            if all(node.report.outcome == "skipped" for node in nodes.all):
                raise ModelNotFoundError(
                    f"none of the Ray cluster's {len(nodes.all)} node(s) has a daemon; start "
                    "`weighthostd` on each, and name its socket with --socket or in the node's "
                    "WEIGHTHOST_SOCKET"
                )
            yield Rollout(nodes, self._socket, progress)

    def _connect(self) -> None:
        try:
            import ray
        except ImportError:
            raise UsageError(
                "a fleet needs Ray, in the release that its cluster runs; install weighthost "
                "with its `ray` extra"
            ) from None
        if ray.is_initialized():
            return
        address = self._address or os.environ.get("RAY_ADDRESS") or "auto"
        if address == "local":
            raise UsageError("a fleet needs a running Ray cluster, and 'local' would start one")
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError) as error:
            raise DaemonUnavailableError(
                f"cannot join the Ray cluster at {address}: {str(error).strip().splitlines()[0]}; "
                "run this on one of its nodes, or pass its head's HOST:PORT with --ray"
            ) from None
        self._owned.callback(ray.shutdown)

    def close(self) -> None:
        """Leave the cluster, if this has joined it."""
        self._owned.close()


def _promote(
    rollout: Rollout, version: VersionInfo, verb: str, *, keep_going: bool, wait: bool = False
) -> FleetReport:
    from weighthost.integrations.ray import _keeper

    if rollout.has_failures and not keep_going:
        raise rollout.error(
            f"{rollout.name} was not promoted, so every node is on the version that it had. Run "
            "this again once these are repaired, or pass --keep-going to leave them behind"
        )
    _keeper.switch_and_keep(rollout, version, verb)
    if wait:
        rollout.nodes.ask(rollout.nodes.all, "wait_for_followers", rollout.nodes.timeout)
    level = "the other nodes are on the new version, and these get it once they are repaired"
    return rollout.finish(level, keep_going=keep_going)


def _anywhere(source: object) -> str:
    """The source as another process would have to write it."""
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"expected the path of a file, got {type(source).__name__}")
    text = os.fsdecode(source)
    return text if is_address(source) else os.path.join(os.getcwd(), text)


def _marked(
    metadata: Mapping[str, Any] | None, verb: str, source: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    """An address may have a secret in its query, which is not kept."""
    kept = {**options, "source": source}
    for option in ("source", "weights"):
        if is_address(kept.get(option)):
            kept[option] = shown(kept[option])
    return {**(metadata or {}), _choice.KEY: {"verb": verb, **kept}}


def _discard(rollout: Rollout, reader: Node, version: VersionInfo, verb: str) -> None:
    """Take back what `verb` has read. A version that was staged on purpose before stays."""
    if facts(version).get("verb") == verb:
        rollout.nodes.one(reader, "discard", rollout.name, version)


def _read_again(rollout: Rollout, name: str, wanted: VersionInfo) -> VersionInfo:
    gone = f"no node holds {name}@{render.digest(wanted.digest)} any more"
    remedy = "load or publish the weights that you want"
    options = facts(wanted)
    source = options.get("source")
    if not isinstance(source, str):
        raise ModelNotFoundError(f"{gone}, and no fleet has read it from a source; {remedy}")
    # Metadata is anybody's to write, so only what a load records is taken from it.
    known = ("device", "weights", "dtype", "key", "variant", "subfolder")
    options = {option: options[option] for option in known if option in options}
    marked = _marked(wanted.metadata, "rollback", source, options)
    try:
        reader, version = rollout.read(source, {**options, "name": name, "metadata": marked})
    except WeightHostError as error:
        raise ModelNotFoundError(f"{gone}, and it cannot be read again: {error}") from None
    if version.digest != wanted.digest:
        _discard(rollout, reader, version, "rollback")
        raise ModelNotFoundError(f"{gone}, and {shown(source)} has changed since; {remedy}")
    return version
