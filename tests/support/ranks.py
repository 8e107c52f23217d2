"""What the ranks of the tests publish and check. Workers import this."""

import time
from pathlib import Path

import torch

import weighthost
from processes import eventually
from weighthost._model import fetch
from weighthost._publish import replica

_SEGMENT = "memfd:weighthost"


def shard(mark, rank, device="cpu", size=1024):
    return {"w": torch.full((size + rank,), float(10 * mark + rank), device=device)}


def publish(name, mark, rank, device="cpu", world_size=2, size=1024, **options):
    weights = shard(mark, rank, device, size)
    return weighthost.publish(name, weights, rank=rank, world_size=world_size, **options)


def mark_of(model, rank):
    """The mark of the whole shard, as this rank would compute on it."""
    with model.hold():
        (value,) = model.state_dict()["w"].unique().tolist()
    mark, its_rank = divmod(int(value), 10)
    assert its_rank == rank
    return mark


def join(file, rank, size=2):
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=size)
    return torch.distributed.group.WORLD


def before_handing_over(action):
    """Run `action` in each publish, once its segments are full and before the daemon has them."""
    fill = replica.fill

    def fill_and_act(*arguments):
        filled = fill(*arguments)
        action()
        return filled

    replica.fill = fill_and_act


def hold_up_the_next_fetch_until(file):
    connect = fetch.Connection

    def wait_and_connect(*arguments):
        fetch.Connection = connect
        eventually(Path(file).exists)
        return connect(*arguments)

    fetch.Connection = wait_and_connect


def split_on_the_cpu(prefixes):
    """Stands in for `replica.by_device`: two pieces, on a machine whose one device is the CPU."""

    def by_name(_, named):
        first = [each for each in named if each[0].startswith(prefixes)]
        second = [each for each in named if not each[0].startswith(prefixes)]
        return [(None, group) for group in (first, second) if group]

    return by_name


class Layer(torch.nn.Module):
    """Computes its shard's mark."""

    def __init__(self, rank):
        super().__init__()
        self.w = torch.nn.Parameter(torch.empty(1024 + rank, device="meta"))

    def forward(self):
        return self.w.min() // 10, self.w.max() // 10


def steps(model, rank, updates):
    """What a serving loop computes with, step by step, until it has updated so often."""
    layer, seen = model.bind(Layer(rank)), []
    while updates:
        updates -= model.refresh()
        seen.append((model.version, *map(int, layer())))
        time.sleep(0.005)
    return seen


class Split(torch.nn.Module):
    """Two layers, which may lie on two devices."""

    def __init__(self, devices=("meta", "meta"), seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = torch.nn.Linear(64, 256).to(devices[0])
        self.second = torch.nn.Linear(256, 8).to(devices[1])

    def forward(self, x):
        for layer in (self.first, self.second):
            x = layer(x if layer.weight.is_meta else x.to(layer.weight.device))
        return x


@torch.no_grad()
def answer(module):
    return module(torch.linspace(-1, 1, 64)).tolist()


def is_hosted(tensor):
    """As the allocator and the kernel tell it."""
    address = tensor.data_ptr()
    if tensor.is_cuda:
        blocks = torch.cuda.memory_snapshot()
        return not any(0 <= address - each["address"] < each["total_size"] for each in blocks)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if _SEGMENT in line]
    spans = [[int(each, 16) for each in line.split()[0].split("-")] for line in lines]
    return any(start <= address < end for start, end in spans)


def weights_of(module):
    """The real tensor of each parameter, by accelerate's own account of what it has offloaded."""
    for owner in module.modules():
        for name, tensor in owner.named_parameters(recurse=False):
            yield owner._hf_hook.weights_map[name] if tensor.is_meta else tensor


def all_hosted(module):
    return {is_hosted(each) for each in weights_of(module)} == {True}
