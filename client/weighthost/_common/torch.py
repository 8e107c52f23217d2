"""torch, imported when it is first used.

`import weighthost` must not bring torch, and a first attach must not wait for our own modules.
A module that takes torch from here cannot use it at import, so its annotations are postponed.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any


class Deferred:
    def __init__(self, name: str) -> None:
        self.__name = name
        self.__module: ModuleType | None = None

    def __getattr__(self, attribute: str) -> Any:
        # Attributes are not kept: libraries replace torch's functions for the length of a block.
        if self.__module is None:
            self.__module = importlib.import_module(self.__name)
        return getattr(self.__module, attribute)


if TYPE_CHECKING:
    import torch
else:
    torch = Deferred("torch")

__all__ = ["Deferred", "torch"]
