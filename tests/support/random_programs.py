"""Seeded random programs, which know nothing of weighthost, and what each of their steps gives.

A program builds, loads, aliases, casts, moves, copies, writes, compiles, trains and calls a few
modules. `steps` runs one. After each step it notes every tensor that the program can reach.
"""

import copy
import gc
import io
import random
import warnings
import zlib
from dataclasses import dataclass

import torch
from torch import nn

import programs

WIDTH = 192


class Tied(nn.Module):
    """Has one parameter under two names, and a buffer and an attribute that are views."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight
        self.register_buffer("turned", self.first.weight.detach().t(), persistent=False)
        self.row = self.first.weight.detach()[3]

    def forward(self, x):
        return self.second(self.first(x)) @ self.turned + self.row.to(x)


class Fused(nn.Module):
    """Its parameters are the halves of one storage."""

    def __init__(self):
        super().__init__()
        self.left, self.right = map(nn.Parameter, torch.randn(2, WIDTH, WIDTH) / WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x) @ self.left @ self.right


class Counting(nn.Sequential):
    """Each call writes a buffer."""

    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH))
        self.register_buffer("calls", torch.zeros(WIDTH))

    def forward(self, x):
        return self[0](x) + self.calls.add_(1)


def _convolution():
    inner = nn.Conv2d(WIDTH, WIDTH, (1, 2), padding=(0, 1)), nn.BatchNorm2d(WIDTH)
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (WIDTH, 1, 1)), *inner, *pool)


def _encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Unflatten(0, (1, 4)), layer, nn.Flatten(0, 1))


def _layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


MAKERS = [_layers, _convolution, _encoder, Tied, Fused, Counting]

ALIASES = {
    "detach": lambda t: t.detach(),
    "data": lambda t: t.data,
    "row": lambda t: t.detach()[-1],
    "transposed": lambda t: t.detach().transpose(0, -1),
    "storage": lambda t: t.new_empty(0).set_(t.untyped_storage()).detach(),
}

WRITES = {
    "mul_": lambda t: t.mul_(0.5),
    "data": lambda t: t.data.add_(0.01),
    "item": lambda t: t.detach().__setitem__(0, 0.25),
    "copy_": lambda t: t.copy_(torch.rand(t.shape) / WIDTH),
    "out": lambda t: torch.neg(t.detach().clone(), out=t.detach()),
    "foreach": lambda t: torch._foreach_mul_([t], 0.75),
    "init": lambda t: nn.init.constant_(t, 0.01),
    "assign": lambda t: setattr(t, "data", t.data * 0.5),
}


@dataclass
class Model:
    make: object
    module: nn.Module
    # What the program calls: the module, or what it has made of that.
    call: object
    # Whether a call must leave the weights shared.
    is_due: bool = True
    # Whether an optimiser or numpy has had its tensors.
    is_held: bool = False


class Program:
    def __init__(self, seed, device):
        self.random, self.device = random.Random(seed), device
        self.models, self.aliases, self.kept = [], [], []
        self.answer = self.private = None
        torch.manual_seed(seed)

    def choose(self, options):
        name = self.random.choice(list(options))
        self.said.append(name)
        return options[name] if isinstance(options, dict) else name

    def add(self, make, module):
        self.models = [*self.models[-2:], Model(make, module, module)]

    def saved(self, value):
        torch.save(value, file := io.BytesIO())
        file.seek(0)
        return torch.load(file, weights_only=False)

    def tensor_of(self, model):
        return self.choose(dict(model.module.named_parameters()))

    def build(self, _):
        make = self.choose({each.__name__: each for each in MAKERS})
        with torch.device(self.device):
            self.add(make, make().train(self.random.random() < 0.3))

    def load(self, model):
        first = next(model.module.parameters())
        state = self.saved(model.make().to(first.device, first.dtype).state_dict())
        way = self.choose(["whole", "assigned", "part", "by hand"])
        if way == "by hand":
            for name, tensor in model.module.state_dict().items():
                tensor.copy_(state[name])
            model.is_due = False
            return
        if way == "part":
            state.popitem(last=False)
        model.module.load_state_dict(state, strict=way != "part", assign=way == "assigned")
        if way == "assigned":
            self.aliases.append(next(iter(state.values())))
        model.is_due = True

    def alias(self, model):
        if self.random.random() < 0.3:
            self.aliases += list(model.module.state_dict().values())[:3]
        else:
            self.aliases.append(self.choose(ALIASES)(self.tensor_of(model)))
        del self.aliases[:-8]

    def to_numpy(self, model):
        tensor = self.tensor_of(model)
        if tensor.is_cpu and tensor.dtype != torch.bfloat16:
            self.aliases.append(torch.from_numpy(tensor.detach().numpy()))
            for each in self.models:  # Some may have the same storage.
                each.is_held = True

    def cast(self, model):
        before = next(model.module.parameters()).dtype
        dtype = self.choose([torch.float32, torch.float64, torch.bfloat16, "channels_last"])
        if dtype == "channels_last":
            model.module.to(memory_format=torch.channels_last)
        else:
            model.module.to(dtype)
            model.is_due |= dtype != before

    def move(self, model):
        model.module.cpu()
        model.module.to(self.device)

    def copy(self, model):
        way = self.choose({"deepcopy": copy.deepcopy, "pickle": self.saved})
        self.add(model.make, way(model.module))

    def write(self, model):
        aliases = [each for each in self.aliases if each.is_floating_point() and each.dim()]
        through_alias = aliases and self.choose(["alias", "parameter"]) == "alias"
        tensor = self.random.choice(aliases) if through_alias else self.tensor_of(model)
        for each in self.models:
            each.is_due = False
        with torch.no_grad():
            self.choose(WRITES)(tensor)

    def compile(self, model):
        module, x = model.module, self.input(model)
        backend = (
            "inductor" if self.device == "cuda" and self.random.random() < 0.2 else "aot_eager"
        )
        ways = {
            "module": lambda: torch.compile(module, backend=backend, fullgraph=True),
            "function": lambda: torch.compile(lambda x: module(x), backend="eager", fullgraph=True),
            "trace": lambda: torch.jit.trace(module, x, check_trace=False),
            "forward": lambda: module.forward,
            "plain": lambda: module,
        }
        model.call = self.choose(ways)()

    def train(self, model):
        model.is_held = True
        # On a GPU, one kernel for all would race with itself where two parameters share memory.
        optimizer = torch.optim.SGD(model.module.parameters(), 0.01, foreach=False)
        self.kept.append(optimizer)
        model.module(self.input(model)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def wait(self, _):
        self.let_time_pass()

    def input(self, model):
        return torch.randn(4, WIDTH).to(next(model.module.parameters()))

    def call(self, model):
        modes = {"no_grad": torch.no_grad, "inference": torch.inference_mode}
        with self.choose(modes | {"grad": torch.enable_grad})():
            answer = model.call(self.input(model))
        self.answer = answer.detach().float().flatten()[::37].tolist()
        # Compiled code and a trace are seen once, and may keep tensors that the module has lost.
        is_seen = model.call is model.module or "forward" in getattr(model.call, "__name__", "")
        if model.is_due and not model.is_held and (is_seen or hasattr(model.call, "_orig_mod")):
            self.private = programs.private_share(model.module)

    def state(self):
        """Each tensor's form and bytes, and the first of the tensors that has the same storage."""
        tensors = list(self.aliases)
        for model in self.models:
            tensors += [*model.module.parameters(), *model.module.buffers()]
        storages = [each.untyped_storage().data_ptr() for each in tensors]
        # A wait for each tensor is slow on a GPU that many processes use.
        values = [each.detach().to("cpu", non_blocking=True) for each in tensors]
        if self.device == "cuda":
            torch.cuda.synchronize()
        firsts = map(storages.index, storages)
        return list(zip(map(_described, tensors, values), firsts, strict=True))


def _described(tensor, values):
    data = values.flatten().clone().view(torch.uint8).numpy()
    form = type(tensor).__name__, tensor.dtype, tensor.device, [*tensor.shape], tensor.stride()
    return str(form), tensor.requires_grad, zlib.crc32(data)


WEIGHTS = {"build": 1, "load": 3, "alias": 3, "cast": 2, "move": 1, "copy": 2, "write": 3}
WEIGHTS |= {"compile": 1, "train": 0.3, "to_numpy": 0.2, "wait": 1, "call": 7}


def steps(seed, device, let_time_pass, without=(), count=16):
    """For each step: its words, its error, all tensors, the answer, and the private part."""
    torch.compiler.reset()
    torch.backends.cudnn.deterministic = True
    # Sharing often searches the heap, and need not go through all that has been imported.
    gc.collect()
    gc.freeze()
    program, found = Program(seed, device), []
    program.let_time_pass = let_time_pass
    weights = {name: weight for name, weight in WEIGHTS.items() if name not in without}
    names = program.random.choices(list(weights), list(weights.values()), k=count)
    warnings.simplefilter("ignore")
    for name in ["build", *names, "call"]:
        program.said, program.answer, program.private, error = [name], None, None, None
        try:
            getattr(program, name)(program.random.choice(program.models or [None]))
        except (RuntimeError, AssertionError) as raised:  # Stock refuses some programs too.
            error = type(raised).__name__, str(raised)[:300]
        said = " ".join(map(str, program.said))
        answer = repr(program.answer)
        found.append((said, error, program.state(), answer, program.private))
    return found
