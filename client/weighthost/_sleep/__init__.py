"""Giving an idle process's GPU memory back: its models' and, behind a gate, its CUDA context's.

`process` waits until no call runs, and has the weights on GPUs unmapped: by the supervisor if the
process is `gated`, and otherwise here, where `ungated` says that this is safe. Weights in host
memory stay mapped, so reading them never faults.

A sleeper keeps its leases, and needs no daemon to wake, until the daemon asks for the room. The
sleeper then lets go of those weights, and `returns` leases them again. `idle` decides when to
sleep unasked.
"""

from weighthost._sleep.gated import why_contexts_cannot_sleep
from weighthost._sleep.idle import sleep_when_idle
from weighthost._sleep.process import sleep, wake

__all__ = ["sleep", "sleep_when_idle", "wake", "why_contexts_cannot_sleep"]
