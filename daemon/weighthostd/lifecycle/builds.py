"""Of the processes that want to publish the same build, one does so and the others wait."""

from collections.abc import Callable

from weighthost._protocol.messages import Build
from weighthostd.core.replicas import Replica
from weighthostd.state.daemon_state import DaemonState


class Builds:
    def __init__(self, state: DaemonState) -> None:
        self._state = state
        # By name and rank.
        self._builders: dict[tuple[str, int], object] = {}

    async def wait(
        self, request: Build, client: object, check_may_build: Callable[[], None]
    ) -> list[Replica]:
        """The name's replicas once it is hosted, or none once `client` is to build its rank."""
        name, key = request.name, (request.name, request.rank)
        while True:
            replicas = [] if request.again else self._state.catalog.ready(name)
            if replicas and not any(r.recovering for r in replicas):
                self._builders.pop(key, None)
                return replicas
            if not replicas and self._builders.get(key, client) is client:
                check_may_build()
                self._builders[key] = client
                return []
            await self._state.wait_for_change(name)

    def end(self, client: object) -> None:
        """The next process that waits takes over whatever `client` has not published."""
        for name, rank in [key for key, builder in self._builders.items() if builder is client]:
            del self._builders[name, rank]
            self._state.notify_change(name)
