"""Which name a source has, for programs that know their model by its path or its address."""

from collections.abc import Sequence

from weighthost._protocol.reports import ModelUse
from weighthostd.core.catalog import Visible
from weighthostd.lifecycle.daemon import Daemon, Registration

UNNOTICED = "it has not yet noticed that its source is hosted"


def sources_of(daemon: Daemon, name: str) -> dict[str, bool]:
    """What the name's versions were loaded from, and whether a version from there is still held.

    A name that was loaded on demand gets no further versions, so it counts as having none.
    """
    held, running = daemon.catalog.listed(name), daemon.loads.get(name)
    sources = {}
    if held and not held[0].transient:
        for version in daemon.catalog.history[name].values():
            sources.update(dict.fromkeys(filter(None, (version.source, version.target)), False))
        sources.update({replica.source.path: True for replica in held})
    if running and not running.request.transient:
        sources[running.source.path] = True
    return sources


def name_of(daemon: Daemon, sources: Sequence[str], visible: Visible) -> str | None:
    """Earlier `sources` count more, and then a name that still holds the source's version."""
    places = {source: at for at, source in enumerate(dict.fromkeys(sources))}
    names = filter(visible, {*daemon.catalog.names(), *daemon.loads}) if places else ()
    found = [
        (places[source], not is_held, name)
        for name in names
        for source, is_held in sources_of(daemon, name).items()
        if source in places
    ]
    return min(found)[2] if found else None


def awaited_name(daemon: Daemon, process: Registration) -> str | None:
    """A name that the process is to follow, and does not know yet."""
    access = daemon.settings.access
    return name_of(daemon, process.awaits, lambda name: access.may_attach(process.peer, name))


def reports_of(daemon: Daemon, process: Registration) -> tuple[ModelUse, ...]:
    """What a process has reported of its models, and what it would if it knew."""
    if name := awaited_name(daemon, process):
        return (*process.models, ModelUse(name=name, behind=UNNOTICED))
    return process.models
