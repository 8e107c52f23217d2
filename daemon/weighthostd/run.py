"""Running the daemon: taking its sockets, telling systemd, SIGHUP, and stopping."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
from collections.abc import Callable

from weighthost._version import __version__
from weighthost.errors import WeightHostError
from weighthostd.api import probes, sockets
from weighthostd.api.router import Router
from weighthostd.api.server import Server
from weighthostd.api.service import Service
from weighthostd.common import logs
from weighthostd.config.settings import Settings
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.state.notify import Notifier
from weighthostd.state.records import state_directory

log = logging.getLogger(__name__)


async def serve(first: Settings, read_again: Callable[[], Settings], notifier: Notifier) -> None:
    """Run until SIGTERM or SIGINT."""
    loop, hung_up = asyncio.get_running_loop(), asyncio.Event()
    with sockets.listening(first.address, first.access.socket_mode) as (listener, plain):
        daemon = Daemon(state_directory(first.address.state), notifier, first)
        service = Service(daemon)
        router = Router(listener)
        server = Server(daemon, service, router)

        async def run() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(server.run(plain))
                tasks.create_task(service.work())
                tasks.create_task(notifier.feed_watchdog())
                tasks.create_task(_tell_when_ready(daemon, notifier))
                while await hung_up.wait():
                    hung_up.clear()
                    await _reconfigure(daemon, service, read_again)

        async with router, probes.serving(daemon), service.running():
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
            plain.close()  # No client is to wait while the last weights are written.
            notifier.say("STOPPING=1")
    log.info("stopped")


def _warn(settings: Settings) -> None:
    for warning in settings.warnings:
        log.warning("%s", warning)


async def _tell_when_ready(daemon: Daemon, notifier: Notifier) -> None:
    """Once each configured model has been tried, so that units after this one find them."""
    while daemon.pending:
        notifier.say("EXTEND_TIMEOUT_USEC=30000000", "STATUS=loading models")
        await daemon.until(lambda: not daemon.pending, seconds=10)
    notifier.say("READY=1", "STATUS=serving")


async def _reconfigure(
    daemon: Daemon, service: Service, read_again: Callable[[], Settings]
) -> None:
    try:
        new, old = await asyncio.to_thread(read_again), daemon.settings
        sockets.set_mode(old.address, new.access.socket_mode)
    except (WeightHostError, OSError) as error:
        log.error("the configuration stays as it was: %s", error)
        return
    if (new.address, new.state, new.metrics) != (old.address, old.state, old.metrics):
        log.warning("socket, state and metrics change only with a restart")
    new = dataclasses.replace(new, address=old.address, state=old.state, metrics=old.metrics)
    daemon.configure(new)
    service.apply_rights()
    logs.set_up(new.log_format)
    _warn(new)
    service.preloads.apply(again=True)
    log.info("read the configuration again")
