"""Ways to write a module's tensors, or to use them unusually. Each must end as it does on stock."""

import copy
import io
import pickle

import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor


class Net(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(8, 16, max_norm=1.0)
        self.linear = nn.Linear(16, 16)
        self.conv = nn.Conv1d(4, 4, 1)
        self.norm = nn.BatchNorm1d(4)
        self.to(device).eval()
        self.register_buffer("decoder", self.linear.weight.detach().t(), persistent=False)
        self.row = self.linear.weight.detach()[3]
        self.x = torch.arange(128.0, device=device).view(2, 4, 16)

    def forward(self, x):
        return self.norm(self.conv(self.linear(x)))


def step(net, **options):
    with torch.enable_grad():
        net(net.x).square().sum().backward()
    torch.optim.AdamW(net.linear.parameters(), **options).step()


def sparse_step(net):
    net.linear.weight.add_(torch.ones_like(net.linear.weight).to_sparse())


def in_inference_mode(net):
    with torch.inference_mode():
        net.linear.weight.detach().t()[3].mul_(2)
        net.norm.train()(net.x)


def under_a_mode(net):
    class Passing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passing():
        in_inference_mode(net)


def by_a_later_operator(net):
    @torch.library.custom_op("weighthost_test::fill", mutates_args=["tensor"])
    def fill(tensor: torch.Tensor) -> None:
        torch.from_dlpack(tensor.detach()).fill_(2)  # As a kernel would, through its raw address.

    fill(net.linear.weight)


def by_a_collective(net):
    group = torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)
    group.allgather([[net.linear.bias.data]], [net.x[0, 0]]).wait()


def in_a_hook(net):
    net.linear.register_forward_pre_hook(lambda layer, _: layer.weight.mul_(2).sum() * 0 + net.x)
    return net(net.x)


def grown(net):
    net.norm.running_mean.resize_(64)[4:] = 1


def saved(net):
    torch.save(net, file := io.BytesIO())
    assert b"weighthost" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).linear.weight.zero_()


def autocast(net):
    with torch.autocast(net.x.device.type, torch.bfloat16):
        return net(net.x)


WRITES = {
    "state_dict": lambda net: [each.add_(2) for each in net.state_dict().values()],
    "an attribute that is a view": lambda net: net.row.zero_(),
    "a buffer that is a view": lambda net: net.decoder.neg_(),
    "a row": lambda net: net.linear.weight[7].zero_(),
    "setitem": lambda net: net.linear.weight.data.__setitem__([1, 2], 3),
    "another dtype": lambda net: net.linear.weight.view(torch.int32).bitwise_and_(1),
    "foreach": lambda net: torch._foreach_mul_(list(net.parameters()), 0.5),
    "out": lambda net: torch.clamp(net.linear.weight, min=0, out=net.linear.weight),
    "eye": lambda net: nn.init.eye_(net.linear.weight),
    "random": lambda net: nn.init.normal_(net.linear.weight),
    "load": lambda net: net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()}),
    "optimiser": step,
    "fused optimiser": lambda net: step(net, fused=True),
    "sparse": sparse_step,
    "max_norm": lambda net: net.table(net.x[0, 0, :2].long()),
    "batch norm": lambda net: net.train()(net.x),
    "instance norm": lambda net: nn.functional.instance_norm(
        net.x, net.norm.running_mean, net.norm.running_var
    ),
    "scripted batch norm": lambda net: torch.jit.script(net.norm.train())(net.x),
    "inference mode": in_inference_mode,
    "dispatch mode": under_a_mode,
    "in a subclass": lambda net: TwoTensor(net.x[0, 0], net.linear.bias.data).detach().mul_(2).b,
    "custom operator": by_a_later_operator,
    "collective": by_a_collective,
    "hook": in_a_hook,
    "vmap": lambda net: torch.vmap(torch.Tensor.neg_)(net.linear.weight.data),
    "resize_": grown,
    "set_": lambda net: net.x.new_empty(0).set_(net.linear.weight).zero_(),
    "set_ to a storage": lambda net: net.x.new_empty(0).set_(net.row.untyped_storage()).zero_(),
    "shallow copy": lambda net: copy.copy(net.row).zero_(),
    "the storage": lambda net: net.row.untyped_storage().fill_(0).tolist(),
    "aot_eager": lambda net: torch.compile(lambda: net.row.mul_(2), backend="aot_eager")(),
}

READS = {
    "call": lambda net: net(net.x),
    "autocast": autocast,
    "add_ to another": lambda net: net.x.clone().add_(net.linear.bias),
    "eval batch norm": lambda net: net.norm.forward(net.x),
    "new": lambda net: [net.row.new([1, 2]), net.row.new_tensor([3]), net.row.new(2).zero_()],
    "type": lambda net: [net.row.type(), repr(net.row), f"{net.row[0].data:.2f}"],
    "deepcopy": lambda net: copy.deepcopy(net).linear.weight.zero_(),
    "pickle": lambda net: pickle.loads(pickle.dumps(net.row)).zero_(),
    "save": saved,
    "script": lambda net: torch.jit.script(net)(net.x),
    "trace": lambda net: torch.jit.trace(net, net.x)(net.x),
    "fx": lambda net: torch.fx.symbolic_trace(net)(net.x),
    "export": lambda net: torch.export.export(net, (net.x,)).module()(net.x),
    "compile": lambda net: torch.compile(net, backend="eager", fullgraph=True)(net.x),
    "layer norm": lambda net: nn.functional.layer_norm(net.x, (16,), net.row, net.linear.bias),
    "legacy class": lambda net: isinstance(net.row, (torch.FloatTensor, torch.cuda.FloatTensor)),
    "factory": lambda net: torch.linspace(net.row[0], net.row[1], 3, device=net.x.device),
    "wrapped number": lambda net: [torch.ldexp(net.x, net.row), 2**net.row],
    "cond": lambda net: torch.ops.higher_order.cond(True, torch.sin, torch.cos, (net.row,)),
    "compiled new": lambda net: torch.compile(
        lambda: net.row.new_tensor([1]) + net.row.new(1).zero_(), backend="eager", fullgraph=True
    )(),
    "transposing": lambda net: net.linear.weight.data.t_().unsqueeze_(0),
}

COMPILED = {
    "a parameter": lambda net: torch.compile(lambda: net.linear.weight.mul_(2).sum())(),
    "batch norm": lambda net: torch.compile(net.norm.train())(net.x),
}
