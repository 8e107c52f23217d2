"""What the sections of one run share: sizes, files and packages, each made on first use."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchmarks import devices, models
from benchmarks.models import Answer, Package
from benchmarks.weights import File, Weights
from benchmarks.workers import Group, Worker, each, gather
from weighthost.demo.__main__ import WIDTHS

_COMPILE_SECONDS = 900


@dataclass(frozen=True)
class Sizes:
    """`llama` is in bytes. Each section takes its numbers of samples from `repeats`."""

    llama: int
    repeats: int = 3
    workers: tuple[int, ...] = (1, 4, 16)
    window_seconds: float = 0.3


FULL = {"cuda": Sizes(14 * 10**9), "cpu": Sizes(14 * 10**8, repeats=5, window_seconds=1)}
QUICK = Sizes(14 * 10**6, 1, (1, 2), 0.1)


class Run:
    def __init__(
        self,
        device: str,
        sizes: Sizes,
        folder: Path,
        release: Path,
        reference: Path | None,
        tiny: Path | None,
    ) -> None:
        self.device = device
        self.sizes = sizes
        self.release = release
        self.weights = Weights.of(sizes.llama)
        self._owned = contextlib.ExitStack()
        self.in_memory, self.on_disk = self._directory(folder), self._directory(None)
        self.reference = Package(
            reference or self.on_disk / "reference.pt2", WIDTHS[device], device
        )
        self.tiny = Package(tiny or self.on_disk / "tiny.pt2", models.TINY_WIDTHS, device)

    def _directory(self, parent: Path | None) -> Path:
        directory = tempfile.TemporaryDirectory(prefix="weighthost-bench-", dir=parent)
        return Path(self._owned.enter_context(directory))

    def compile(self, names: set[str]) -> None:
        """Compile those of the named packages that do not exist, side by side."""
        packages = [getattr(self, name) for name in sorted(names)]
        missing = [package for package in packages if not package.path.exists()]
        with Group(len(missing), fresh=True, timeout=_COMPILE_SECONDS) as group:
            gather([worker.start(missing[index].compile) for index, worker in enumerate(group)])

    @functools.cached_property
    def library(self) -> Path:
        """The reference package's, unpacked."""
        return self.reference.unpack(self.on_disk / "unpacked")

    @functools.cached_property
    def expected(self) -> Answer:
        """What the reference model answers under the stock loader."""
        with Worker() as worker:
            return worker.call(models.load_stock, self.reference)[1]

    @functools.cached_property
    def llama(self) -> File:
        return self._owned.enter_context(self.written(self.weights))

    @functools.cached_property
    def stored_llama(self) -> File:
        """Where programs usually find a model: on a disk, written back, and in the page cache."""
        file = self._owned.enter_context(self.written(self.weights, [self.on_disk]))
        with file.path.open("rb") as opened:
            os.fsync(opened)
        return file

    @contextlib.contextmanager
    def written(self, contents: Weights, parents: Sequence[Path] = ()) -> Iterator[File]:
        """A file in memory or, without room, in the page cache. transformers loads its folder."""
        parents = parents or (self.in_memory, self.on_disk)
        for parent in parents:
            if shutil.disk_usage(parent).free > contents.size:
                break
        else:
            raise OSError(f"there is no room for {contents} in {' or '.join(map(str, parents))}")
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            Path(folder, "config.json").write_text(json.dumps(contents.config))
            with self.worker() as worker:
                file = worker.call(contents.write, Path(folder, "model.safetensors"), self.device)
            yield file

    @contextlib.contextmanager
    def worker(self) -> Iterator[Worker]:
        """One that has started CUDA."""
        with Worker() as worker:
            worker.call(devices.start, self.device)
            yield worker

    @contextlib.contextmanager
    def workers(self, count: int) -> Iterator[Group]:
        """So many, which have started CUDA side by side."""
        with Group(count) as group:
            each(group, devices.start, self.device)
            yield group

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._owned.close()
