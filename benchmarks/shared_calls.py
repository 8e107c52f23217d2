"""A shared model's time per call, over that of stock: `python -m benchmarks.shared_calls`.

Four architectures run eagerly and compiled, on one small input, so that the host's work per
operator decides. The two sides take turns. `copies` counts the tensors that became private, and
`in Python` the operators of one call that passed through the guard against writes.

On the CPU the models are tiny and the guard is turned on, which shows what it costs a GPU's host.
"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import click
import torch
import transformers

import weighthost
from benchmarks.daemons import Daemon
from benchmarks.devices import finish
from weighthost._common.patches import replace
from weighthost._weights import guard, writes

MODELS = "Bert", "Llama", "ResNet", "ConvNext"

_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8}
_TINY: dict[str, dict[str, Any]] = {
    "Bert": _TEXT,
    "Llama": _TEXT | {"num_hidden_layers": 12},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 8, 8, 8]},
    "ConvNext": {"hidden_sizes": [8, 8, 8, 8]},
}
_SMALL_LLAMA = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 12}


def build(name: str, device: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """A model and its input."""
    on_gpu = _SMALL_LLAMA if name == "Llama" else {}
    config = getattr(transformers, f"{name}Config")(**_TINY[name] if device == "cpu" else on_gpu)
    config.use_cache = False
    model = getattr(transformers, f"{name}Model")(config).to(device).eval()
    if name in ("Bert", "Llama"):
        return model, torch.ones(1, 16, dtype=torch.long, device=device)
    side = 32 if device == "cpu" else 224
    return model, torch.ones(1, 3, side, side, device=device)


def seconds(call: Callable[[torch.Tensor], object], given: torch.Tensor) -> float:
    began = finish(given.device.type)
    call(given)
    finish(given.device.type)
    return time.monotonic() - began


def compare(name: str, device: str, mode: str, socket: str, repeats: int) -> str:
    stock, given = build(name, device)
    shared = weighthost.share(copy.deepcopy(stock), socket=socket)
    for layer in stock.modules():  # The guard changes how the commonest layers are called.
        vars(layer)["_compiled_call_impl"] = None
    calls: list[Any] = [stock, shared]
    if mode == "compiled":
        calls = [torch.compile(each) for each in calls]
    for call in calls * 3:
        call(given)
    before = guard.kernel_calls()
    calls[1](given)
    in_python = guard.kernel_calls() - before
    pairs = [[seconds(call, given) for call in calls] for _ in range(repeats)]
    usual = statistics.median(first for first, _ in pairs)
    ratio = statistics.median(second / first for first, second in pairs)
    copies = sum(writes.is_written(each.untyped_storage()) for each in shared.state_dict().values())
    return f"{name:10}{mode:10}{usual * 1e3:10.2f}{ratio:12.3f}{copies:8}{in_python:11}"


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
@click.option("--model", "models", type=click.Choice(MODELS), multiple=True, default=MODELS)
@click.option("--mode", "modes", type=click.Choice(["eager", "compiled"]), multiple=True)
@click.option("--repeats", default=300)
def main(device: str, models: tuple[str, ...], modes: tuple[str, ...], repeats: int) -> None:
    click.echo(f"{'':20}{'stock, ms':>10}{'over stock':>12}{'copies':>8}{'in Python':>11}")
    with Daemon(device) as daemon, replace(guard, "is_needed", lambda _: True), torch.no_grad():
        for mode in modes or ("eager", "compiled"):
            for name in models:
                click.echo(compare(name, device, mode, daemon.socket, repeats))


if __name__ == "__main__":
    main()
