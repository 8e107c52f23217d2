"""The standard library's threads and waits, as they were before gevent patched them.

A patched wait lets other greenlets run. torch keeps its modes, such as `inference_mode`, for each
thread and not for each greenlet, so a wait within a model's call would mix up two requests' modes.
"""

import sys
from types import ModuleType
from typing import Any


def unpatched(module: ModuleType, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    if monkey and hasattr(monkey, "get_original"):  # It may be half imported.
        return monkey.get_original(module.__name__, name)
    return getattr(module, name)
