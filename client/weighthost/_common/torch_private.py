"""The private names of torch that we use, each with what we rely on.

tests/unit/test_torch_private.py fails when torch changes one. The write guard and the watch on
first calls name for themselves what they patch. Importing this file imports no torch.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from weighthost._common.patches import Library
from weighthost._common.torch import Deferred, torch

if TYPE_CHECKING:
    from torch.utils import _python_dispatch, _pytree

    pytree, dispatch = _pytree, _python_dispatch
else:
    # Flattens nested arguments. A package records its call in this format.
    pytree = Deferred("torch.utils._pytree")
    # Has `TorchDispatchMode`, which sees every operator.
    dispatch = Deferred("torch.utils._python_dispatch")

TORCH = Library("torch", "2.11", "2.14")

# A module's dicts, by attribute. We read them, since `state_dict` runs hooks that rename or gather.
PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"
# Its dicts of the hooks that run before and after `forward`.
PRE_HOOKS, HOOKS = "_forward_pre_hooks", "_forward_hooks"
# The attribute of a DTensor that holds this rank's part.
LOCAL_TENSOR = "_local_tensor"
# The name under which `torch.compile` registers a module in its wrapper.
COMPILED_MODULE = "_orig_mod"
# The mark of `assume_constant_result`, which makes the compiler run a function while it traces.
RUN_WHILE_TRACING = "_dynamo_marked_constant"
# Every module that `torch.jit.script` or `trace` makes comes from one of these.
SCRIPT_MAKERS = (
    ("torch.jit._recursive", "create_script_module"),
    ("torch.jit._trace", "make_module"),
)

# The attribute in which a TorchScript module has its C++ module.
SCRIPT = "_c"
# `torch.jit.freeze` passes this function a C++ module, and keeps the one that it returns.
FREEZES_SCRIPT = "torch._C", "_freeze_module"
# Inductor looks this function up each time that it folds weights into constants.
FREEZES_GRAPH = "torch._inductor.freezing", "freeze"
# Each call of compiled code passes its compiler to this function, from a frame that lasts as long.
BEGINS_COMPILED_CALL = "torch._dynamo.eval_frame", "_callback_from_stance"
# What `aot_compile` makes is called through this method instead.
RUNS_PRECOMPILED = "torch._dynamo.aot_compile", "AOTCompiledFunction", "__call__"
# Each call of a GraphModule passes through this method, which gets that module first.
RUNS_GRAPH = "torch.fx.graph_module", "_WrappedCall", "__call__"
# A tensor's version counter, which grows with each write that autograd sees.
VERSION = "_version"

# A module's set of the buffers that `state_dict` leaves out.
non_persistent_buffers = attrgetter("_non_persistent_buffers_set")
# The OrderedDict of a module's hooks, which each call runs in order.
forward_pre_hooks = attrgetter(PRE_HOOKS)
# The tensor that a view keeps alive, or None.
base_of = attrgetter("_base")
# An operator's schema, which says what it writes or aliases.
SCHEMA = "_schema"


def load_hooks(module: torch.nn.Module) -> list[Any]:
    """What `load_state_dict` calls for this module. torch wraps a pre-hook, as `hook`."""
    tables = module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    return [getattr(each, "hook", each) for table in tables for each in table.values()]


def custom_state(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own part of `state_dict`, if its class adds to that. No hook runs."""
    saved: dict[str, Any] = {}
    methods = "get_extra_state", "_save_to_state_dict"
    if any(getattr(type(module), each) is not getattr(torch.nn.Module, each) for each in methods):
        module._save_to_state_dict(saved, "", True)
    return saved


def as_class(kind: type[Any], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """`data` as a `kind`, without its constructor, which may take any arguments."""
    tensor: torch.Tensor = torch.Tensor._make_subclass(kind, data, requires_grad)
    return tensor


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors look into the storage. torch also counts its Python object."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def tensor_holders(tensor: torch.Tensor) -> int:
    """How many references C++ has to the tensor, besides that of its Python object."""
    return int(tensor._use_count()) - 1  # type: ignore[attr-defined]


def has_storage(tensor: torch.Tensor) -> bool:
    """False for a sparse tensor, and for the wrappers of `torch.func`."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )


def script_tensors(module: Any) -> list[torch.Tensor]:
    """The parameters and buffers that a TorchScript module holds itself, in C++."""
    native = vars(module).get("_c")
    if native is None:
        return []
    tables: Any = torch._C.ParameterDict(native), torch._C.BufferDict(native)
    return [tensor for table in tables for _, tensor in table.items()]


def no_torch_function() -> Any:
    """In this block, no subclass or mode intercepts a call."""
    return torch._C.DisableTorchFunction()


def plain_torch_function() -> Any:
    """The `__torch_function__` of a subclass whose operations give plain tensors."""
    return torch._C._disabled_torch_function_impl


def parse_to(*args: Any, **kwargs: Any) -> Any:
    """The device, dtype, non_blocking and memory format, as `Module.to` reads its arguments."""
    return torch._C._nn._parse_to(*args, **kwargs)


def is_transforming() -> bool:
    """Whether this thread is within `torch.jit.trace`, or a `torch.func` transform."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def is_tracing_a_function() -> bool:
    """Whether this thread is within `torch.jit.trace` of something other than a module."""
    return torch._C._is_tracing() and torch.jit._trace._trace_module_map is None


def is_in_bad_fork() -> bool:
    """Whether this process was forked after torch had started CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


def aoti() -> Any:
    """Has `AOTIModelContainerRunner{Cpu,Cuda}`, which take constants that they do not own."""
    return torch._C._aoti


def exported_program(graph: bytes, weights: dict[str, Any], constants: dict[str, Any]) -> Any:
    """An archive's graph on these tensors. `torch.export.load` would read the weights itself."""
    from torch._export.serde import schema, serialize

    stored = serialize._bytes_to_dataclass(schema.ExportedProgram, graph)
    for spec in stored.graph_module.signature.input_specs:
        if spec.type == "parameter":
            key = spec.parameter.parameter_name
            weights[key] = torch.nn.Parameter(weights[key], False)
    return serialize.ExportedProgramDeserializer().deserialize(stored, weights, constants)


def active_modes() -> list[object]:
    """This thread's torch function modes and dispatch modes."""
    functions: list[object] = torch.overrides._get_current_function_mode_stack()
    return [*functions, *dispatch._get_current_dispatch_mode_stack()]


def never_compile(function: Callable[..., Any], *, nor_its_callees: bool = True) -> None:
    """Between its graphs, torch.compile would compile the function as if it were the program's."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_its_callees else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)
