"""The functions that a program has given to `Model.on_update`."""

from collections.abc import Callable

from weighthost._common.locks import reentrant_lock
from weighthost._common.torch import torch


class Callbacks:
    """An update makes them owed, and whoever next enters the model runs them. False if empty."""

    def __init__(self) -> None:
        self.are_owed = False
        self._functions: list[Callable[[], object]] = []
        self._turn = reentrant_lock()
        self._are_running = False

    def __bool__(self) -> bool:
        return bool(self._functions)

    def add(self, function: Callable[[], object]) -> None:
        self._functions.append(function)

    def owe(self) -> None:
        self.are_owed = bool(self._functions)

    def run(self) -> None:
        """Other threads wait here meanwhile. After an error, the callbacks are still owed."""
        with self._turn:
            if self._are_running or not self.are_owed:  # A callback may call the model.
                return
            try:
                self._are_running = True
                with torch.inference_mode(False), torch.no_grad():
                    for function in self._functions:
                        function()
                self.are_owed = False
            finally:
                self._are_running = False

    def after_fork(self) -> None:
        self._turn, self._are_running = reentrant_lock(), False
