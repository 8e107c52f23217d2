"""Processes that run the functions they are sent."""

import contextlib
import gc
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Several times the slowest step, which is writing the Llama's file.
STEP_SECONDS = 45.0
_EXIT_SECONDS = 10.0

# In a worker: what it keeps from one call to the next.
held: dict[str, Any] = {}
owned = contextlib.ExitStack()


class WorkerError(Exception):
    pass


class Worker:
    """Forked from a server that has imported torch or, if `fresh`, a new interpreter.

    A forked process pays for each page that it first touches, so first uses need fresh ones.
    """

    def __init__(self, *, fresh: bool = False, timeout: float = STEP_SECONDS) -> None:
        context: Any = multiprocessing.get_context("spawn" if fresh else "forkserver")
        self._timeout = timeout
        self._busy = False
        self._pipe, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
        self.pid: int = self._process.pid

    def start(self, task: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> Callable[[], R]:
        """Returns a function that waits for the result."""
        if self._busy:
            raise WorkerError(f"cannot run {task.__name__}: an earlier step never ended")
        self._pipe.send((task, args, kwargs))
        self._busy = True

        def result() -> R:
            if not self._pipe.poll(self._timeout):
                raise TimeoutError(f"{task.__name__} took over {self._timeout:g} s")
            try:
                failure, value = self._pipe.recv()
            except (EOFError, ConnectionError):
                self._process.join(_EXIT_SECONDS)
                failure = f"the worker exited with status {self._process.exitcode}"
            self._busy = False
            if failure:
                raise WorkerError(f"in {task.__name__}:\n{failure}")
            return value  # type: ignore[no-any-return]

        return result

    def call(self, task: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return self.start(task, *args, **kwargs)()

    def dismiss(self) -> None:
        """Make it exit, without waiting."""
        self._pipe.close()
        if self._busy:
            self._process.kill()

    def close(self) -> None:
        self.dismiss()
        self._process.join(_EXIT_SECONDS)
        if self._process.exitcode is None:
            self._process.kill()
            self._process.join(_EXIT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Group(list[Worker]):
    """Workers that take each step together."""

    def __init__(
        self, count: int = 0, *, fresh: bool = False, timeout: float = STEP_SECONDS
    ) -> None:
        self._fresh, self._timeout = fresh, timeout
        self.resize(count)

    def resize(self, count: int) -> list[Worker]:
        """Returns the workers that are new."""
        leaving, self[count:] = self[count:], []
        for worker in leaving:
            worker.dismiss()
        for worker in leaving:
            worker.close()
        kept = len(self)
        self.extend(Worker(fresh=self._fresh, timeout=self._timeout) for _ in range(count - kept))
        return self[kept:]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resize(0)


def each(
    workers: Iterable[Worker], task: Callable[P, R], *args: P.args, **kwargs: P.kwargs
) -> list[R]:
    """Run `task` in all of them at once."""
    return gather([worker.start(task, *args, **kwargs) for worker in workers])


def gather(pending: Iterable[Callable[[], R]]) -> list[R]:
    """Every result is collected before a failure is raised, so that the workers stay usable."""
    results, failures = [], []
    for result in pending:
        try:
            results.append(result())
        except WorkerError as failure:
            failures.append(failure)
    if failures:
        raise failures[0]
    return results


def _serve(pipe: Connection) -> None:
    reply: tuple[str | None, object]
    # Otherwise each collection in a forked worker would go through all of torch's objects.
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            task, args, kwargs = pipe.recv()
            try:
                reply = None, task(*args, **kwargs)
            except Exception:
                reply = traceback.format_exc(), None
            pipe.send(reply)
    # The stock loader removes its unpacked files only when it is deleted.
    let_go()
    os._exit(0)


def let_go() -> None:
    held.clear()
    owned.close()
    gc.collect()


def sleep_until(instant: float) -> None:
    """`time.monotonic` is one clock for all processes."""
    time.sleep(max(0.0, instant - time.monotonic()))
