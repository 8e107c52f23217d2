"""Running the daemon: taking its sockets, telling systemd, SIGHUP, and stopping."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
from collections.abc import Callable
from http import HTTPStatus

from weighthost._version import __version__
from weighthost.errors import WeightHostError
from weighthostd.api import probes, sockets
from weighthostd.api.router import Router
from weighthostd.api.server import Server
from weighthostd.api.service import Service
from weighthostd.common import logs
from weighthostd.config.settings import LiveSettings, Settings
from weighthostd.lifecycle.assembly import Lifecycle
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.notify import Notifier
from weighthostd.state.records import state_directory

log = logging.getLogger(__name__)

_EXTENSION_SECONDS = 30


async def serve(first: Settings, read_again: Callable[[], Settings], notifier: Notifier) -> None:
    """Run until SIGTERM or SIGINT."""
    settings, loop, hung_up = LiveSettings(first), asyncio.get_running_loop(), asyncio.Event()
    with sockets.listening(first.address, first.access.socket_mode) as (listener, plain):
        lifecycle = Lifecycle(DaemonState(state_directory(first.address.state), notifier), settings)
        service = Service(settings, lifecycle)
        router = Router(listener)
        server = Server(settings, service, router)

        async def run() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(server.run(plain))
                tasks.create_task(lifecycle.work())
                tasks.create_task(notifier.feed_watchdog())
                tasks.create_task(_tell_when_ready(lifecycle, notifier))
                while await hung_up.wait():
                    hung_up.clear()
                    await _reconfigure(settings, read_again, lifecycle)

        pages = _pages(service, lifecycle)
        async with router, probes.serving(first.metrics, pages), lifecycle.running():
            running = asyncio.create_task(run())

            def stop() -> None:
                server.stopping = True
                running.cancel()

            loop.add_signal_handler(signal.SIGHUP, hung_up.set)
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, stop)
            log.info("weighthostd %s is listening at %s", __version__, first.address.path)
            _warn(first)
            with contextlib.suppress(asyncio.CancelledError):
                await running
            notifier.say("STOPPING=1")
    log.info("stopped")


def _warn(settings: Settings) -> None:
    for warning in settings.warnings:
        log.warning("%s", warning)


async def _tell_when_ready(lifecycle: Lifecycle, notifier: Notifier) -> None:
    """Once each configured model has been tried, so that units after this one find them."""
    while lifecycle.preloads.pending:
        notifier.say(f"EXTEND_TIMEOUT_USEC={_EXTENSION_SECONDS}000000", "STATUS=loading models")
        await lifecycle.state.until(
            lambda: not lifecycle.preloads.pending, seconds=_EXTENSION_SECONDS / 3
        )
    notifier.say("READY=1", "STATUS=serving")


async def _reconfigure(
    settings: LiveSettings, read_again: Callable[[], Settings], lifecycle: Lifecycle
) -> None:
    try:
        new, old = await asyncio.to_thread(read_again), settings.now
        sockets.set_mode(old.address, new.access.socket_mode)
    except (WeightHostError, OSError) as error:
        log.error("the configuration stays as it was: %s", error)
        return
    if (new.address, new.metrics) != (old.address, old.metrics):
        log.warning("socket and metrics change only with a restart")
    settings.now = dataclasses.replace(new, address=old.address, metrics=old.metrics)
    logs.set_up(new.log_format)
    _warn(new)
    lifecycle.preloads.apply(again=True)
    log.info("read the configuration again")


def _pages(service: Service, lifecycle: Lifecycle) -> probes.Pages:
    def readiness() -> tuple[HTTPStatus, str]:
        # Without the reasons, which hold paths: anybody may be asking.
        if unready := [name for name, _ in lifecycle.preloads.unready()]:
            return HTTPStatus.SERVICE_UNAVAILABLE, f"not ready: {', '.join(unready)}\n"
        return HTTPStatus.OK, "ready\n"

    return {
        "/metrics": lambda: (HTTPStatus.OK, service.queries.exposition(lambda _: True)),
        "/healthz": lambda: (HTTPStatus.OK, "alive\n"),
        "/readyz": readiness,
    }
