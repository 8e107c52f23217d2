"""Building vLLM's model without weights, and giving it a hosted shard.

A shard's description has rows: a path, and the value that belongs there, if any. Some are put
`before` vLLM's last loading step, which on processed weights mostly chooses kernels, and the others
`after` it. `twin` decides which rows there are.
"""

import copy
import enum
import gc
import hashlib
import json
import weakref
from typing import Any

from vllm.config import CompilationMode
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.utils import weights_already_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from weighthost._common.torch import torch
from weighthost._common.torch_private import PARAMETERS, SCHEMA, dispatch, pytree
from weighthost._eager.binding import Binding
from weighthost._eager.description import Rebuilder
from weighthost._eager.empty import empty_parameters
from weighthost._eager.slots import dense_slots
from weighthost._eager.tensors import is_dense
from weighthost._rpc.lease import Lease
from weighthost.errors import IncompatibleError
from weighthost.integrations._vllm.differences import ABSENT, are_alike, get, put
from weighthost.integrations._vllm.options import stock_load_config

DESCRIPTION = "weighthost-vllm.json"

# vLLM writes scales in place, and so each engine has its own. A weight is far larger.
_MOST_SCALE_BYTES = 128


def spare_config(config: Any) -> Any:
    """A model enters its layers in its configuration, so each needs one of its own."""
    config = copy.deepcopy(config)
    config.compilation_config.mode = CompilationMode.NONE
    config.load_config = stock_load_config(config.load_config)
    return config


def empty_model(config: Any, prefix: str = "") -> Any:
    """Its parameters, and its views of them, are on the meta device."""
    with (
        set_default_torch_dtype(config.model_config.dtype),
        torch.device(config.device_config.device),
        empty_parameters(),
    ):
        model = initialize_model(config, prefix=prefix)
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, QuantizeMethodBase) and not method.supports_pre_processed_weights:
            raise IncompatibleError(
                f"{config.model_config.model} cannot be shared, since this vLLM does not let "
                f"{type(method).__name__} (of {name}) run on weights that another engine has "
                "processed; use another --load-format, or another quantisation"
            )
    return model.eval()


def outline(model: Any) -> str:
    """The layers, their kernels and their parameters. Engines with one key must agree on it."""
    rows = []
    for name, module in model.named_modules(remove_duplicate=False):
        if (method := getattr(module, "quant_method", None)) is not None:
            choices = (
                str(each) if isinstance(each, enum.Enum) else type(each).__name__
                for each in vars(method).values()
                if isinstance(each, enum.Enum) or "Kernel" in type(each).__name__
            )
            rows.append([name, type(method).__name__, sorted(choices)])
        for key, each in module.named_parameters(recurse=False):
            rows.append([name, key, str(each.dtype), [*each.shape]])
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def description_of(lease: Lease) -> Any:
    return json.loads(lease.files()[DESCRIPTION])


def fill(model: Any, model_config: Any, binding: Binding) -> None:
    """Give an empty model the shard. It shares what lies in a parameter's memory."""
    weights = binding.weights
    described = description_of(weights.lease)
    if described["modules"] != outline(model):
        raise IncompatibleError(
            f"{weights.lease.model.name} was made by an engine with other layers or kernels; "
            "give both engines the same options and libraries, or unload it"
        )
    storages = {name: weights.storage_key(index) for name, index in binding.indices.items()}
    of_parameters = {
        storages.get(node[1]) for path, node in described["before"] if PARAMETERS in path
    }
    shared: dict[str, torch.Tensor] = {}

    def tensor_named(name: str) -> torch.Tensor:
        _, _, size = storages[name]
        if size <= _MOST_SCALE_BYTES or storages[name] not in of_parameters:
            return binding.private(name)
        return shared.setdefault(name, binding.shared(name))

    rebuilder = Rebuilder(model, tensor_named, weights.device)
    put_rows(rebuilder, described["before"])
    take_last_step(rebuilder, model_config, shared)
    put_rows(rebuilder, described["after"])
    binding.count_rest(dense_slots(model).values())
    binding.report()


def put_rows(rebuilder: Rebuilder, rows: list[Any]) -> None:
    for path, *node in rows:
        match node:
            case []:
                value = ABSENT
            case [{"path": other}]:
                value = get(rebuilder.root, other)
            case _:
                value = rebuilder.value(*node)
        put(rebuilder.root, path, value)


def take_last_step(
    rebuilder: Rebuilder, model_config: Any, read_only: dict[str, torch.Tensor]
) -> "Watched":
    watched = Watched(read_only)
    with set_default_torch_dtype(model_config.dtype), weights_already_processed(), watched:
        process_weights_after_loading(rebuilder.root, model_config, rebuilder.device)
    return watched


class Watched(dispatch.TorchDispatchMode):
    """Drops writes that would change no hosted tensor, refuses others, and follows the reads.

    Some layers write their result over itself, which would fault, and some compute further
    values, which an update would leave behind.
    """

    def __init__(self, hosted: dict[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hosted = {_address(each): name for name, each in hosted.items() if _address(each)}
        # A storage's Python object lasts as long as the storage.
        self._origins = weakref.WeakKeyDictionary[torch.UntypedStorage, set[str]]()
        self._in_numbers: set[str] = set()

    def derived_from(self) -> set[str]:
        """The names of the hosted tensors whose values have gone into something private."""
        gc.collect()
        return self._in_numbers.union(*self._origins.values())

    def has_derived(self, value: Any) -> bool:
        return is_dense(value) and value.untyped_storage() in self._origins

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = getattr(func, SCHEMA)
        arguments, kwargs = schema.arguments, kwargs or {}
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        writing = (each.name for each in arguments if each.alias_info and each.alias_info.is_write)
        written = _tensors([given.get(name) for name in writing])
        if torch.Tag.inplace_view in func.tags:
            written = []
        read = set[str]().union(*map(self._origins_of, _tensors((args, kwargs))))

        originals = {id(each): each for each in written if _address(each) in self._hosted}
        spares = {key: each.clone() for key, each in originals.items()}
        args, kwargs = pytree.tree_map(lambda each: spares.get(id(each), each), (args, kwargs))
        result = func(*args, **kwargs)
        for key, original in originals.items():
            if not are_alike(original, spares[key]):
                raise IncompatibleError(
                    f"vLLM changes {self._hosted[_address(original)]} in each engine, so this "
                    "model cannot be shared; use another --load-format"
                )
        back = {id(spares[key]): original for key, original in originals.items()}
        result = pytree.tree_map(lambda each: back.get(id(each), each), result)

        name = schema.name.partition("::")[2]
        if isinstance(result, int | float):
            self._in_numbers |= read
        elif read and not (name.startswith("new_") or name.endswith("_like")):
            for each in _tensors((result, written)):
                if each.numel() and _address(each) not in self._hosted:
                    self._origins.setdefault(each.untyped_storage(), set()).update(read)
        return result

    def _origins_of(self, tensor: torch.Tensor) -> set[str]:
        if name := self._hosted.get(_address(tensor)):
            return {name}
        return self._origins.get(tensor.untyped_storage(), set())


def _tensors(tree: object) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(tree) if is_dense(each)]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
