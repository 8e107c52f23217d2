"""The two compiled models, and PyTorch's own ways to run them."""

import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from benchmarks import devices

Answer = NDArray[np.float32]

TINY_WIDTHS = (64, 128, 32)


@dataclass(frozen=True)
class Package:
    """Linear, ReLU, Linear with these widths, compiled for batches of four."""

    path: Path
    widths: tuple[int, int, int]
    device: str

    def example(self) -> torch.Tensor:
        return torch.linspace(-1, 1, 4 * self.widths[0]).reshape(4, -1).to(self.device)

    def module(self, device: str) -> nn.Module:
        """The eager form, with the weights that `compile` and the demo give it."""
        first, second, third = self.widths
        torch.manual_seed(0)
        layers = nn.Linear(first, second, device=device), nn.Linear(second, third, device=device)
        return nn.Sequential(layers[0], nn.ReLU(), layers[1]).eval().requires_grad_(False)

    def compile(self) -> None:
        with torch.no_grad():
            exported = torch.export.export(self.module(self.device), (self.example(),))
            torch._inductor.aoti_compile_and_package(exported, package_path=str(self.path))

    def stock(self) -> Any:
        """The stock loader, without the seconds that aoti_load_package spends on imports."""
        return torch._C._aoti.AOTIModelPackageLoader(str(self.path), "model", False, 1, -1)

    def unpack(self, directory: Path) -> Path:
        """Returns the library, which has its kernels beside it."""
        with zipfile.ZipFile(self.path) as archive:
            archive.extractall(directory)
        (library,) = directory.rglob("*.wrapper.so")
        return library


class Private:
    """The runner that the stock loader makes, and with it a private copy of the weights.

    Many workers share one unpacked `library`, where the stock loader would unpack one for each.
    """

    def __init__(self, library: Path, device: str, num_runners: int = 1) -> None:
        aoti: Any = torch._C._aoti
        if device == "cuda":
            self._runner = aoti.AOTIModelContainerRunnerCuda(
                str(library), num_runners, "cuda:0", str(library.parent)
            )
        else:
            self._runner = aoti.AOTIModelContainerRunnerCpu(str(library), num_runners)

    def __call__(self, x: torch.Tensor) -> Any:
        return self._runner.run([x])[0]


def answer(output: torch.Tensor) -> Answer:
    return output.detach().cpu().numpy()


def load_stock(package: Package) -> tuple[float, Answer]:
    """Seconds to a runner, and what it answers."""
    x = package.example()
    began = devices.finish(package.device)
    loader = package.stock()
    return time.monotonic() - began, answer(loader.run([x])[0])


def check(found: Answer, expected: Answer, *, exact: bool = True) -> None:
    """Only the same kernels on as many threads give the same bits."""
    if exact:
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3, equal_nan=False)
