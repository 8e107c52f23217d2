"""What the sections of one run share: sizes, files and packages, each made on first use."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchmarks import devices, models
from benchmarks.checkpoints import Checkpoint, File
from benchmarks.models import Answer, Package
from benchmarks.rivals import Rival, Settings
from benchmarks.workers import Worker
from weighthost.demo.__main__ import WIDTHS

COMPILE_SECONDS = 900
# Several samples of a step that takes this long would add more time than knowledge.
_SAMPLING_SECONDS = 4.0


@dataclass(frozen=True)
class Sizes:
    """`large` is the large checkpoint's bytes. `repeats` is for slow steps, and more for quick."""

    large: int
    repeats: int = 3
    workers: tuple[int, ...] = (1, 2, 4, 8, 16)
    serving: tuple[int, ...] = (2, 8)
    window_seconds: float = 0.3
    tensors: tuple[int, ...] = (1_000, 10_000, 100_000)
    crowd: tuple[int, int] = (10, 100)

    @property
    def small(self) -> int:
        return self.large // 10


FULL = {"cuda": Sizes(14 * 10**9), "cpu": Sizes(14 * 10**8, repeats=5, window_seconds=1)}
QUICK = Sizes(14 * 10**7, 1, (1, 2), (2,), 0.1, (100, 1_000), (1, 10))


class Run:
    def __init__(
        self, device: str, sizes: Sizes, reference: Path | None, tiny: Path | None
    ) -> None:
        self.device = device
        self.sizes = sizes
        self.fastest: tuple[Rival, Settings] | None = None
        self._reference, self._tiny = reference, tiny
        self._owned = contextlib.ExitStack()
        self._files: dict[Checkpoint, File] = {}
        self.in_memory, self.on_disk = self._directory("/dev/shm"), self._directory(None)

    def _directory(self, parent: str | None) -> Path:
        directory = tempfile.TemporaryDirectory(prefix="weighthost-bench-", dir=parent)
        return Path(self._owned.enter_context(directory))

    def _package(self, path: Path | None, name: str, widths: tuple[int, int, int]) -> Package:
        package = Package(path or self.on_disk / f"{name}.pt2", widths, self.device)
        if path is None:
            print(f"  compiling the {name} model", flush=True)
            with Worker(fresh=True, timeout=COMPILE_SECONDS) as worker:
                worker.call(package.compile)
        return package

    @functools.cached_property
    def reference(self) -> Package:
        return self._package(self._reference, "reference", WIDTHS[self.device])

    @functools.cached_property
    def tiny(self) -> Package:
        return self._package(self._tiny, "tiny", models.TINY_WIDTHS)

    @functools.cached_property
    def library(self) -> Path:
        """The reference package's, unpacked."""
        return self.reference.unpack(self.on_disk / "unpacked")

    @functools.cached_property
    def expected(self) -> Answer:
        """What the reference model answers under the stock loader."""
        with Worker() as worker:
            return worker.call(models.load_stock, self.reference)[1]

    @property
    def large(self) -> File:
        return self._file(Checkpoint.of(self.sizes.large))

    @property
    def small(self) -> File:
        return self._file(Checkpoint.of(self.sizes.small))

    def _file(self, contents: Checkpoint) -> File:
        if contents not in self._files:
            path = self.in_memory / f"kept{len(self._files)}.safetensors"
            self._files[contents] = contents.write(path)
        return self._files[contents]

    @contextlib.contextmanager
    def written(self, contents: Checkpoint, name: str, *, disk: bool = False) -> Iterator[File]:
        path = (self.on_disk if disk else self.in_memory) / f"{name}.safetensors"
        try:
            yield contents.write(path)
        finally:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def worker(self, device: str | None = None) -> Iterator[Worker]:
        """One that has started CUDA."""
        with Worker() as worker:
            worker.call(devices.start, device or self.device)
            yield worker

    def rounds(self, seconds: float = _SAMPLING_SECONDS) -> Iterator[int]:
        """As many as `repeats`, but none begins after so many seconds.

        On the CPU there are three all the same: new pages make single samples vary widely there.
        """
        deadline = time.monotonic() + seconds
        for index in range(self.sizes.repeats):
            yield index
            if time.monotonic() > deadline and (self.device == "cuda" or index >= 2):
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._owned.close()
