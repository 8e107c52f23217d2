"""While the process sleeps, any use of a bound module's tensors wakes it."""

from collections.abc import Callable

from weighthost._eager import hooks
from weighthost._eager.tripwire import Tripwire

_wires: list[Tripwire] = []


def install(on_trip: Callable[[], None]) -> None:
    _wires.append(Tripwire(hooks.guarded(), on_trip, harmless=("data_ptr", "untyped_storage")))


def remove() -> None:
    while _wires:
        _wires.pop().remove()
