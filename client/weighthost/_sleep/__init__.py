"""Giving an idle process's GPU memory back: its models' and its CUDA context's.

To fall asleep, `process` waits until no call runs, unmaps every model, and has a helper process
suspend the CUDA context (`context`, `helper`). A model's next call wakes the process, and
so does any other use that `tripwires`, `dormant` or `blocked` notices. `process` then gets each
model's weights back while the context is restored. `idle` decides when to sleep unasked.
"""

from weighthost._sleep.context import why_contexts_cannot_sleep
from weighthost._sleep.idle import sleep_when_idle
from weighthost._sleep.process import sleep, wake

__all__ = ["sleep", "sleep_when_idle", "wake", "why_contexts_cannot_sleep"]
