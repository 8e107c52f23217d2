"""What `Model.hold` returns."""

import contextlib
from collections.abc import Callable
from typing import Generic, TypeVar

from weighthost._common.read_write_lock import Entry
from weighthost._model.attached_model import AttachedModel
from weighthost._weights import awake

M = TypeVar("M")

_LOOK_SECONDS = 0.002


class Hold(Entry, contextlib.ContextDecorator, Generic[M]):
    """For one `with` or `async with` block, or as a decorator."""

    is_hold = True

    def __init__(self, model: M, attached: Callable[[], AttachedModel]) -> None:
        self._model, self._open = model, attached

    def _recreate_cm(self) -> "Hold[M]":
        return Hold(self._model, self._open)

    def __enter__(self) -> M:  # type: ignore[override]
        try:
            # Kept, so that the weights stay mapped if the model is closed inside the block.
            self._attached = attached = self._open()
            attached.enter(self)
            return self._model
        except BaseException:
            self.close()
            raise

    async def __aenter__(self) -> M:
        import asyncio

        if awake.wake:
            await asyncio.to_thread(_wake)
        while self._open().should_wait_for_holds():  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.close()


def _wake() -> None:
    with Entry() as entry:
        awake.enter(entry)
