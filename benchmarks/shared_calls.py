"""Time per call under `weightctl run`, over that of stock: `python -m benchmarks.shared_calls`.

Four architectures run eagerly and compiled, on one small input, so that the host's work per
operator decides. A stock process and a shared one take turns on one core. Equal processes can
differ by a few percent, so a row is the median of several such pairs. `private` counts the
parameters that are not shared afterwards, and `in Python` the operators of one call that passed
through the guard against writes.

On the CPU the models are tiny and the guard is turned on, which shows what it costs a GPU's host.
"""

import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
import torch
import transformers

import weighthost
from benchmarks.daemons import Daemon
from benchmarks.devices import finish
from benchmarks.workers import Worker, WorkerError, gather, held
from weighthost._common.patches import replace
from weighthost._weights import guard, writes

MODELS = "Bert", "Llama", "ResNet", "ConvNext"
MODES = "eager", "compiled"
CALLS_PER_TURN = 5
_COMPILE_SECONDS = 900

_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8}
_TINY: dict[str, dict[str, Any]] = {
    "Bert": _TEXT,
    "Llama": _TEXT | {"num_hidden_layers": 12},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 16, 16, 16]},
    "ConvNext": {"hidden_sizes": [16, 16, 16, 16]},
}
_SMALL_LLAMA = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 12}


def build(name: str, device: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """A model and its input."""
    on_gpu = _SMALL_LLAMA if name == "Llama" else {}
    config = getattr(transformers, f"{name}Config")(**_TINY[name] if device == "cpu" else on_gpu)
    config.use_cache = False
    with torch.device(device):
        model = getattr(transformers, f"{name}Model")(config).eval()
    if name in ("Bert", "Llama"):
        return model, torch.ones(1, 16, dtype=torch.long, device=device)
    side = 32 if device == "cpu" else 224
    return model, torch.ones(1, 3, side, side, device=device)


def load(name: str, device: str, socket: str | None) -> None:
    """In a worker, which stays stock without a socket."""
    sys.modules["torchao"] = None  # type: ignore[assignment]  # transformers would import it, slowly.
    if socket:
        replace(guard, "is_needed", lambda _: True)
        weighthost.install(socket=socket, strict=True)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    held["model"], held["input"] = build(name, device)


def warm_up(name: str, device: str, mode: str, socket: str | None) -> None:
    if "model" not in held:
        load(name, device, socket)
    held["call"] = torch.compile(held["model"]) if mode == "compiled" else held["model"]
    take_turn()


def take_turn() -> float:
    """The seconds of the quickest call, since other work on the machine only ever adds time."""
    call, given, times = held["call"], held["input"], []
    for _ in range(CALLS_PER_TURN):
        began = finish(given.device.type)
        call(given)
        times.append(finish(given.device.type) - began)
    return min(times)


def counts() -> tuple[int, int]:
    before = guard.kernel_calls()
    held["call"](held["input"])
    in_python = guard.kernel_calls() - before
    storages = [parameter.untyped_storage() for parameter in held["model"].parameters()]
    return sum(not writes.loan_of(s) or writes.is_written(s) for s in storages), in_python


def measure(pair: list[Worker], seconds: float) -> tuple[float, float]:
    """The stock process's seconds, and the other's over those."""
    stock, shared = pair
    cores = os.sched_getaffinity(0)
    for worker in pair:
        os.sched_setaffinity(worker.pid, {max(cores)})
    pairs, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        pairs.append((stock.call(take_turn), shared.call(take_turn)))
    for worker in pair:
        os.sched_setaffinity(worker.pid, cores)
    usual = statistics.median(first for first, _ in pairs)
    return usual, statistics.median(second / first for first, second in pairs)


def compare(pairs: list[list[Worker]], seconds: float) -> str:
    times, ratios = zip(*(measure(pair, seconds / len(pairs)) for pair in pairs), strict=True)
    private, in_python = max(shared.call(counts) for _, shared in pairs)
    ratio = f"{statistics.median(ratios):12.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    return f"{statistics.median(times) * 1e3:10.2f}{ratio}{private:9}{in_python:11}"


@contextlib.contextmanager
def reporting(name: str, failed: set[str]) -> Iterator[None]:
    """One model's failure leaves the other models' rows."""
    try:
        yield
    except (WorkerError, OSError) as error:
        click.echo(f"{name} has failed: {error}")
        failed.add(name)


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
@click.option("--model", "models", type=click.Choice(MODELS), multiple=True, default=MODELS)
@click.option("--mode", "modes", type=click.Choice(MODES), multiple=True, default=MODES)
@click.option("--seconds", default=2.0, help="How long to measure each row.")
@click.option("--pairs", "count", default=3, help="How many pairs of processes each row has.")
def main(
    device: str, models: tuple[str, ...], modes: tuple[str, ...], seconds: float, count: int
) -> None:
    # All workers compile at once, and each would start a pool as large as the machine.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Or no fork could start CUDA.
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
    click.echo(f"{'':20} stock, ms  over stock{'':17}  private  in Python")
    failed: set[str] = set()
    with Daemon(device) as daemon, contextlib.ExitStack() as stack:
        sockets = None, daemon.socket

        def new_pair() -> list[Worker]:
            return [stack.enter_context(Worker(timeout=_COMPILE_SECONDS)) for _ in sockets]

        pairs = {name: [new_pair() for _ in range(count)] for name in models}
        for mode in modes:
            warming = {}
            for name in models:
                with reporting(name, failed):
                    sides = (s for pair in pairs[name] for s in zip(pair, sockets, strict=True))
                    warming[name] = [w.start(warm_up, name, device, mode, at) for w, at in sides]
            ready = []
            for name, pending in warming.items():
                with reporting(name, failed):
                    gather(pending)
                    ready.append(name)
            daemon.rest()
            for name in ready:
                with reporting(name, failed):
                    click.echo(f"{name:10}{mode:10}{compare(pairs[name], seconds)}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
