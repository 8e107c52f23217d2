"""What a new process does between the end of `import torch` and its first answer."""

import sys
import time

from benchmarks import workers
from benchmarks.models import Answer, Package, answer


def one_product(package: Package) -> tuple[float, Answer]:
    began = time.monotonic()
    x = package.example()
    output = answer(x @ x.T)
    return time.monotonic() - began, output


def with_weighthost(package: Package, socket: str) -> tuple[float, Answer]:
    assert "weighthost" not in sys.modules, "its import would not be timed"
    began = time.monotonic()
    import weighthost

    model = workers.held["model"] = weighthost.attach("reference", socket=socket)
    output = answer(model(package.example()))
    return time.monotonic() - began, output


def with_stock_loader(package: Package) -> tuple[float, Answer]:
    began = time.monotonic()
    loader = workers.held["model"] = package.stock()
    output = answer(loader.run([package.example()])[0])
    return time.monotonic() - began, output


def stock_runner(package: Package) -> tuple[float, float, Answer]:
    """The instants at which its imports are done and its runner is ready, and its answer."""
    imported = time.monotonic()
    loader = workers.held["model"] = package.stock()
    return imported, time.monotonic(), answer(loader.run([package.example()])[0])
