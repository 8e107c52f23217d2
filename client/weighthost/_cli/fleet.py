"""`weightctl fleet`: the same verbs, on every node of a Ray cluster."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from weighthost._cli import display
from weighthost._cli.options import json_option, print_json, socket, socket_option, source_options
from weighthost._common import render

if TYPE_CHECKING:
    from weighthost.integrations.ray import FleetReport, NodeReport

Command = Callable[..., None]

# No node has failed, but some were skipped. 2 is click's, for a wrong argument.
_MISSED_STATUS = 3


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None:
        context.meta.setdefault("fleet", {})[option.name] = value


def _cluster_options(command: Command) -> Command:
    """On the group and on each verb, so that they may stand before or after the verb."""
    shared = functools.partial(click.option, expose_value=False, callback=_remember)
    address = shared(
        "--ray",
        "address",
        metavar="ADDRESS",
        help="The cluster's head. Default: RAY_ADDRESS, else the cluster of this machine.",
    )
    timeout = shared(
        "--timeout",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SECONDS",
        help="How long a node may stay silent before it has failed. Default: 60.",
    )
    return address(timeout(socket_option(command)))


def _change_options(command: Command) -> Command:
    keep_going = click.option(
        "--keep-going",
        is_flag=True,
        help="If nodes fail, go on with the others. The status is still 1.",
    )
    return keep_going(json_option(_cluster_options(command)))


@click.group()
@_cluster_options
def fleet() -> None:
    """Manage a model on every node of a Ray cluster that has a daemon.

    If a node fails before the promotion, every node keeps its version. Nodes that miss a
    promotion, or join later, catch up by themselves. The status is 1 if a node has failed, and 3 if
    one was skipped.
    """


def _run(verb: str, subject: str | None, as_json: bool, **options: Any) -> None:
    from weighthost._source.address import shown
    from weighthost.integrations.ray import Fleet, FleetError

    as_text = _listing if verb == "list" else _outcomes
    show = print_json if as_json else as_text
    cluster = click.get_current_context().meta.get("fleet", {})
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),  # Ray prints there, and so does the report.
            Fleet(socket=socket(), **cluster) as joined,
            display.progress_bar(shown(subject or "")) as progress,
        ):
            if verb not in ("list", "unload"):
                options["progress"] = progress
            report = getattr(joined, verb)(subject, **options)
    except FleetError as error:
        if error.report:
            show(error.report)
        raise
    show(report)
    if report.failed:
        what = "could not be asked" if verb == "list" else "were left behind"
        raise click.ClickException(_naming(report.failed, what))
    if report.missed:
        click.echo(_naming(report.missed, "were skipped"), err=True)
        sys.exit(_MISSED_STATUS)


def _naming(nodes: Sequence[NodeReport], what: str) -> str:
    lines = "".join(f"\n  {node.node}: {node.reason}" for node in nodes)
    return f"{len(nodes)} node(s) {what}:{lines}"


@fleet.command()
@click.argument("source")
@click.option("--name", help="Default: the file's stem, or the folder's name. Give it to update.")
@click.option(
    "--device", multiple=True, metavar="D", help="cpu or cuda:N. Repeat it for a copy on each."
)
@source_options
@click.option("--pin/--no-pin", default=None, help="Never park it to make room.")
@click.option("--stage", is_flag=True, help="Stage it on every node, and leave it to `promote`.")
@_change_options
def load(source: str, **options: Any) -> None:
    """Read SOURCE once, stage it on every node, and then promote it."""
    _run("load", source, **options)


@fleet.command("list")
@click.argument("name", required=False)
@json_option
@_cluster_options
def list_(name: str | None, as_json: bool) -> None:
    """Show which nodes have which digest."""
    _run("list", name, as_json)


@fleet.command()
@click.argument("name")
@click.option("--wait", is_flag=True, help="Return once every follower has updated.")
@_change_options
def promote(name: str, **options: Any) -> None:
    """Make the newest staged version, or NAME@DIGEST, current on every node.

    With nothing staged, give every node the version that most of them have.
    """
    _run("promote", name, **options)


@fleet.command()
@click.argument("name")
@_change_options
def rollback(name: str, **options: Any) -> None:
    """Put every node on the version before the current one, or on NAME@DIGEST.

    A repeat only brings nodes level. To go further back, give the digest.
    """
    _run("rollback", name, **options)


@fleet.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Even if it is in use. Its clients go on running.")
@_change_options
def unload(name: str, **options: Any) -> None:
    """Take a model, or with NAME@DIGEST a staged version, out of every node's catalog."""
    _run("unload", name, **options)


def _outcomes(report: FleetReport) -> None:
    rows = [("NODE", "OUTCOME", "VERSION", "DEVICE", "RECEIVED", "")]
    for node in report.nodes:
        held = next((each for each in node.versions if each.digest == report.digest), None)
        version, devices = (str(held.version), ",".join(held.devices)) if held else ("-", "-")
        remark = "read the source" if node.read_source else ""
        if node.outcome == "skipped":
            remark = str(node.reason)
        received = render.size(node.received_bytes)
        rows.append((node.node, node.outcome, version, devices, received, remark))
    display.table(rows)
    if report.digest:
        states = [v.state for n in report.nodes for v in n.versions if v.digest == report.digest]
        current, staged = states.count("ready") + states.count("parked"), states.count("staged")
        daemons = sum(node.outcome != "skipped" for node in report.nodes)
        version = f"{report.name}@{render.digest(report.digest)}"
        click.echo(
            f"{version} is current on {current} of {daemons} node(s)"
            + (f", and staged on {staged}" if staged else "")
        )


def _listing(report: FleetReport) -> None:
    answered = [node for node in report.nodes if node.outcome not in ("failed", "skipped")]
    groups: dict[tuple[str, str, str, str], list[str]] = {}
    sizes = {}
    for node in answered:
        for each in node.versions:
            key = (
                each.name,
                each.state,
                render.digest(each.digest),
                render.digest(each.files_digest),
            )
            groups.setdefault(key, []).append(node.node)
            sizes[key] = render.size(each.bytes)
    for name in {key[0] for key in groups}:
        if lacking := [n.node for n in answered if all(v.name != name for v in n.versions)]:
            groups[name, "absent", "-", "-"] = lacking
    rows = [
        (*key, sizes.get(key, "-"), f"{len(nodes)}/{len(answered)}", " ".join(nodes))
        for key, nodes in sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1])))
    ]
    if rows:
        display.table([("NAME", "STATE", "DIGEST", "FILES", "SIZE", "COUNT", "NODES"), *rows])
    elif answered:
        click.echo(f"None of the {len(answered)} node(s) has {report.name or 'a model'}.")
    for node in report.nodes:
        if node.outcome == "skipped" and not node.missed:
            click.echo(f"{node.node} is left out: {node.reason}")
