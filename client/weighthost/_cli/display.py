"""What `weightctl` prints for people."""

import contextlib
import datetime
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import click

from weighthost._common import render
from weighthost._protocol import reports
from weighthost._rpc.connection import OnProgress

if TYPE_CHECKING:
    from weighthost._protocol.inspection import Inspection


def _tabulate(rows: Sequence[Sequence[str]]) -> str:
    """Never wrapped or cut, so that it can be piped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _columns(rows: Sequence[Mapping[str, object]]) -> str:
    """Each row has the same keys, which head the columns. A column of None alone is left out."""
    heads = [head for head in rows[0] if any(row[head] is not None for row in rows)]
    return _tabulate([heads, *([_cell(row[head]) for head in heads] for row in rows)])


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else render.plain(str(value))


def table(rows: Sequence[Sequence[str]]) -> None:
    click.echo(_tabulate(rows))


def _fields(values: Mapping[str, object]) -> str:
    """By name, a line or several. A field without a line is left out."""
    rows = []
    for name, value in values.items():
        if value not in (None, ""):
            lines = value if isinstance(value, list | tuple) else [value]
            rows += [("" if number else name, str(line)) for number, line in enumerate(lines)]
    return _tabulate(rows)


@contextlib.contextmanager
def progress_bar(source: str) -> Iterator[OnProgress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(render.plain(os.path.basename(source)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)


def _title(replica: reports.ModelInfo) -> str:
    title = f"{replica.name}@{replica.version}"
    return title if replica.shard.is_whole else f"{title} ({replica.shard})"


def loaded(replicas: Sequence[reports.ModelInfo], *, changed: bool) -> None:
    for replica in replicas:
        state = "ready" if changed else "already loaded"
        if replica.state == "staged":
            state = "staged"
        size = f"{render.size(replica.bytes)} ({replica.handles})"
        if changed and replica.common_bytes:
            size += f", {render.size(replica.common_bytes)} of it held already"
        click.echo(f"{_title(replica)} is {state} on {replica.device}: {size}")
    if replicas[0].files:
        click.echo(f"files: {render.some(replicas[0].files)}")
    for line in _unshared(replicas[0].unshared):
        click.echo(f"not shared: {line}")
    for note in replicas[0].notes:
        click.echo(f"note: {note}")
    if any(runner.route == "swapped" for runner in replicas[0].runners):
        click.echo("note: each client has a private copy for a moment, so attaches take turns")


def unloaded(replicas: Sequence[reports.ModelInfo]) -> None:
    for replica in replicas:
        size = render.size(replica.bytes - replica.common_bytes)
        resident = replica.state in ("ready", "draining", "staged") and not replica.reason
        fate = f"{size} freed" if resident else f"it was {replica.state}"
        if replica.clients:
            fate = f"{size} will be freed when its {len(replica.clients)} client(s) have gone"
        click.echo(f"unloaded {_title(replica)} from {replica.device}; {fate}")


def listing(replicas: Sequence[reports.ModelInfo]) -> str:
    if not replicas:
        return "No models are loaded. Load one with `weightctl load model.pt2`."
    rows = [
        {
            "NAME": each.name,
            "VERSION": each.version,
            "STATE": "staged,parked" if each.state == "staged" and each.reason else each.state,
            "DEVICE": each.device,
            "HANDLES": each.handles or "-",
            "SIZE": render.size(each.bytes),
            "CLIENTS": len(each.clients),
            "SAVED": render.size(each.saved_bytes),
            "COMMON": render.size(each.common_bytes),
            "PINNED": each.pinned,
            # Only where there is something to say, since the table is wide already.
            "PRIVATE": render.size(each.private_bytes) if each.private_bytes else None,
            "SHARD": None if each.shard.is_whole else each.shard,
            "ASLEEP": sum(client.asleep for client in each.clients) or None,
            "CHECKPOINT": each.checkpoint,
        }
        for each in replicas
    ]
    notes = [f"{r.name}@{r.version} is lost: {r.reason}" for r in replicas if r.state == "lost"]
    notes += [f"{r.name} has fallen back: {r.fell_back}" for r in replicas if r.fell_back]
    return "\n".join([_columns(rows), *dict.fromkeys(notes)])


def processes(found: Sequence[reports.ProcessInfo]) -> str:
    if not found:
        return "No process uses weighthost. Start one with `weightctl run -- COMMAND`."
    rows = [
        {
            "PID": each.pid or (f"({each.own_pid})" if each.own_pid else "-"),
            "USER": each.user,
            "LABEL": each.label,
            "STATE": each.role or ("asleep" if each.asleep else "awake"),
            "SHARED": render.size(each.shared_bytes),
            "PRIVATE": render.size(each.private_bytes),
            "MODELS": render.some(_versions(each), 3) or "-",
            "WHY": "; ".join(each.reasons) or None,
        }
        for each in found
    ]
    return _columns(rows)


def _versions(process: reports.ProcessInfo) -> list[str]:
    """A build's own name says little, so its checkpoint stands for it."""
    leased = (use for use in process.models if use.version)
    return list(dict.fromkeys(use.checkpoint or f"{use.name}@{use.version}" for use in leased))


def history(versions: Sequence[reports.VersionInfo]) -> str:
    rows = [
        (
            str(each.version),
            each.state,
            each.time or "-",
            render.plain(each.user or "-"),
            render.digest(each.digest),
            _source(each),
            json.dumps(each.metadata) if each.metadata else "",
        )
        for each in versions
    ]
    for each in versions:
        for change in each.changes:
            what = f"in place of version {change.replaced}" if change.replaced else ""
            who = render.plain(change.user)
            rows.append((str(each.version), change.action, change.time or "-", who, "", what, ""))
    rows.sort(key=lambda row: row[2])
    heads = "VERSION", "STATE", "TIME", "USER", "DIGEST", "SOURCE", "METADATA"
    notes = [f"version {each.version} has NaN in {each.nan}" for each in versions if each.nan]
    return "\n".join([_tabulate([heads, *rows]), *notes])


def _source(version: reports.VersionInfo) -> str:
    if version.commit:
        return f"{version.source} at {version.commit[:12]}"
    return f"{version.source} -> {version.target}" if version.target else version.source


def _client(client: reports.ClientInfo) -> list[str]:
    facts = []
    if client.behind:
        facts.append(f"behind: {client.behind}")
    if client.asleep:
        facts.append(f"asleep: {client.sleep_note}" if client.sleep_note else "asleep")
    if client.wake_seconds is not None:
        facts.append(f"woke in {client.wake_seconds:.2f} s")
    if client.shared_bytes is not None:
        facts.append(f"shares {render.size(client.shared_bytes)}")
    facts += [f"keeps {line}" for line in _unshared(client.unshared, each="")]
    return [str(client), *(f"  {fact}" for fact in facts)]


def _usage(device: reports.DeviceInfo) -> str:
    line = f"{device.device}: {render.size(device.resident_bytes)}"
    if device.budget_bytes is not None:
        line += f" of {render.size(device.budget_bytes)}"
    if device.loader_bytes:
        line += f", and {render.size(device.loader_bytes)} for the loader"
    return line


def details(model: reports.ModelDetails) -> str:
    return "\n\n".join(_fields(_about(each)) for each in (model, *model.others))


def status(daemon: reports.DaemonStatus) -> str:
    return _fields(
        {
            "daemon": f"weighthostd {daemon.version}, pid {daemon.pid}",
            "socket": daemon.socket,
            "device": daemon.device,
            "uptime": datetime.timedelta(seconds=round(daemon.uptime_seconds)),
            "models": daemon.models,
            "clients": daemon.clients,
            "resident": [render.size(daemon.resident_bytes), *map(_usage, daemon.devices)],
            "host copies": render.size(daemon.host_copy_bytes),
            "saved": [
                f"{render.size(daemon.saved_bytes)} against private copies",
                f"{render.size(daemon.deduplicated_bytes)} by holding equal tensors once",
            ],
            "not ready": daemon.unready,
            "not sharing": daemon.not_sharing and [*daemon.not_sharing, "see `weightctl ps`"],
        }
    )


def top(daemon: reports.DaemonStatus, replicas: Sequence[reports.ModelInfo]) -> str:
    rows = [
        {
            "MODEL": f"{replica.name}@{replica.version}",
            "DEVICE": replica.device,
            "PID": client.pid or "-",
            "UID": client.uid,
            "ASLEEP": client.asleep,
            "WOKE IN": "-" if client.wake_seconds is None else f"{client.wake_seconds:.2f} s",
            "PRIVATE": render.size(sum(part.bytes for part in client.unshared)),
            "FOLLOWS": "behind" if client.behind else client.follow,
            "CLIENT": client.label,
        }
        for replica in replicas
        for client in replica.clients
    ]
    return "\n\n".join([status(daemon), listing(replicas), _columns(rows) if rows else ""])


def _about(replica: reports.ModelInfo) -> dict[str, object]:
    state = [f"{replica.state}: {replica.reason}" if replica.reason else replica.state]
    if replica.transient:
        state.append("goes a while after its last client")
    if replica.pinned:
        state.append("pinned")
    about: dict[str, object] = {
        "name": replica.name,
        "version": replica.version,
        "shard": None if replica.shard.is_whole else replica.shard,
        "state": state,
        "fell back": replica.fell_back,
        "source": replica.source,
        "checkpoint": replica.checkpoint,
        "files": render.some(replica.files),
        "device": f"{replica.device} ({replica.gpu_uuid})" if replica.gpu_uuid else replica.device,
    }
    if replica.state == "loading":
        return about
    is_in_use = any(not each.asleep for each in replica.clients)
    otherwise = "what its clients keep, below" if replica.private_bytes else "nothing"
    return about | {
        "weights": f"{render.size(replica.bytes)}: {replica.tensors} tensor(s) in "
        f"{replica.segments} {replica.handles} segment(s)",
        "dtype": replica.dtype,
        "digest": replica.digest,
        "NaN in": replica.nan,
        "on disk": _on_disk(replica),
        "last use": "now" if is_in_use else replica.last_used or "never",
        "runner": _runners(replica.runners),
        "not shared": _unshared(replica.unshared) or otherwise,
        "note": replica.notes,
        "saved": render.size(replica.saved_bytes),
        "common": f"{render.size(replica.common_bytes)} with other models or versions",
        "clients": [line for client in replica.clients for line in _client(client)] or "none",
        "cut off": replica.cut_off,
    }


def _on_disk(replica: reports.ModelInfo) -> str | None:
    if replica.disk_note:
        return f"no: {replica.disk_note}"
    return None if replica.on_disk is None else _cell(replica.on_disk)


def inspection(found: "Inspection") -> str:
    text = _fields(
        {
            "source": found.source,
            "files": render.some(found.files),
            "format": found.format,
            "target": found.target,
            "weights": f"{render.size(found.bytes)} in {len(found.tensors)} tensor(s)",
            "runner": _runners(found.runners),
            "shared": render.size(found.shared_bytes),
            "not shared": _unshared(found.unshared) or "nothing",
            "note": found.notes,
            "runs here": "yes" if found.obstacle is None else f"no: {found.obstacle}",
        }
    )
    rows = [
        {
            "TENSOR": tensor.name,
            "DTYPE": tensor.dtype,
            "SHAPE": list(tensor.shape),
            "SIZE": render.size(tensor.bytes),
            "SHARED": tensor.shared,
        }
        for tensor in found.tensors[:40]
    ]
    if rows:
        text += f"\n\n{_columns(rows)}"
    if rest := len(found.tensors) - len(rows):
        text += f"\nand {rest} more, which --json lists"
    return text


def _runners(infos: Sequence[reports.RunnerInfo]) -> list[str]:
    return [f"{runner.model_name}: {runner.route} route" for runner in infos]


def _unshared(parts: Sequence[reports.Unshared], each: str = " per client") -> list[str]:
    lines = []
    for part in parts:
        size = render.size(part.bytes) if part.certain else f"up to {render.size(part.bytes)}"
        tensors = f" ({render.some(part.tensors, 4)})" if part.tensors else ""
        lines.append(render.plain(f"{size}{each}{tensors}: {part.reason}"))
    return lines
