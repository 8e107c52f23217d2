"""What `_common/torch_private.py` relies on. A failure here means that torch has changed."""

import importlib
import io
import zipfile

import pytest
import torch
from torch import nn

from weighthost._common import torch_private as private
from weighthost._common.patches import patch


class Stateful(nn.Linear):
    def get_extra_state(self):
        return 7


class Tagged(torch.Tensor):
    def __new__(cls, never):
        raise AssertionError

    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return "intercepted"


def test_a_module_s_tables():
    module = nn.Sequential(layer := nn.Linear(1, 1, bias=False))
    layer.register_buffer("table", torch.zeros(1), persistent=False)
    assert getattr(module, private.SUBMODULES) == {"0": layer}
    assert getattr(module, private.HOOKS) == {module.register_forward_hook(print).id: print}
    assert getattr(layer, private.PARAMETERS) == {"weight": layer.weight, "bias": None}
    assert getattr(layer, private.BUFFERS) == {"table": layer.table}
    assert private.non_persistent_buffers(layer) == {"table"}
    assert private.custom_state(layer) == {}
    assert private.custom_state(Stateful(1, 1))["_extra_state"] == 7


def test_a_module_s_hooks():
    module, calls = nn.Identity(), []
    module.register_load_state_dict_pre_hook(print)
    module.register_load_state_dict_post_hook(repr)
    assert private.load_hooks(module) == [print, repr]
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    second = module.register_forward_pre_hook(lambda *_: calls.append(2))
    private.forward_pre_hooks(module).move_to_end(second.id, last=False)
    module(0)
    assert calls == [2, 1]


def test_subclasses():
    tagged = private.as_class(Tagged, torch.ones(1), True)
    assert type(tagged) is Tagged and tagged.sum() == "intercepted"
    with private.no_torch_function():
        assert tagged.sum() == 1 and tagged.requires_grad

    class Plain(torch.Tensor):
        __torch_function__ = private.plain_torch_function()

    assert type(torch.ones(1).as_subclass(Plain) + 1) is torch.Tensor


def test_views_and_their_storage():
    base = torch.zeros(4)
    storage = base.untyped_storage()
    assert private.storage_users(storage) == 1 and private.base_of(base) is None
    view = base[1:]
    assert private.storage_users(storage) == 2 and private.base_of(view) is base
    assert view.untyped_storage() is storage


def test_the_arguments_of_to():
    parsed = private.parse_to("cpu", torch.half, memory_format=torch.channels_last)
    assert parsed == (torch.device("cpu"), torch.half, False, torch.channels_last)


def test_operators_and_their_arguments():
    seen = []

    class Seeing(private.dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    with Seeing():
        torch.ones(1).add_(1)
    assert getattr(seen[-1], private.SCHEMA).arguments[0].alias_info.is_write
    leaves, spec = private.pytree.tree_flatten(([1], {"a": 2}))
    spec = private.pytree.treespec_loads(private.pytree.treespec_dumps(spec))
    assert leaves == [1, 2] and spec.child(1).context == ["a"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_tracing_and_transforms():
    made, seen = [], []

    def make(original, module, *args, **kwargs):
        made.append(module)
        return original(module, *args, **kwargs)

    def note(tensor):
        seen.append(private.is_transforming())
        return tensor + 1

    script, trace = ((importlib.import_module(at), name) for at, name in private.SCRIPT_MAKERS)
    with patch(*script, make):
        torch.jit.script(scripted := nn.ReLU())
    with patch(*trace, make):
        torch.jit.trace(traced := nn.ReLU(), torch.ones(1))
    assert scripted in made and traced in made
    note(torch.ones(1))
    torch.vmap(note)(torch.ones(1))
    torch.jit.trace(note, torch.ones(1), check_trace=False)
    assert seen == [False, True, True]


def test_the_compiler_s_marks():
    module = nn.ReLU()
    assert dict(torch.compile(module, backend="eager").named_children()) == {
        private.COMPILED_MODULE: module
    }
    assert getattr(torch.compiler.assume_constant_result(lambda: 1), private.RUN_WHILE_TRACING)


def test_a_dtensor_s_part():
    from torch.distributed.tensor import DTensor

    assert private.LOCAL_TENSOR in DTensor.__slots__


def test_an_exported_graph_runs_on_other_tensors():
    saved = io.BytesIO()
    torch.export.save(torch.export.export(nn.Linear(1, 1, bias=False), (torch.ones(1),)), saved)
    archive = zipfile.ZipFile(saved)
    graph = archive.read(next(n for n in archive.namelist() if n.endswith("models/model.json")))
    program = private.exported_program(graph, {"weight": torch.full((1, 1), 3.0)}, {})
    assert program.module()(torch.ones(1)) == 3


def test_the_runners():
    """tests/client/test_routes.py runs each constructor and method."""
    runner = private.aoti().AOTIModelContainerRunnerCpu
    for method in (
        "run",
        "get_call_spec",
        "get_constant_names_to_original_fqns",
        "update_constant_buffer",
        "swap_constant_buffer",
        "free_inactive_constant_buffer",
    ):
        assert hasattr(runner, method)
    assert private.is_in_bad_fork() is False
