"""Building vLLM's model without weights, and giving it a hosted shard."""

import enum
import gc
import hashlib
import json
import weakref
from typing import Any

from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.utils import weights_already_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.torch_private import BUFFERS, PARAMETERS, SCHEMA, dispatch, pytree
from weighthost._eager.binding import Binding
from weighthost._eager.description import Rebuilder
from weighthost._eager.empty import empty_parameters
from weighthost._eager.slots import ATTRIBUTES, Place, dense_slots, places_of
from weighthost._eager.tensors import is_dense
from weighthost._rpc.lease import Lease
from weighthost.errors import IncompatibleError

DESCRIPTION = "weighthost-vllm.json"

# vLLM writes scales in place, and so each engine has its own. A weight is far larger.
_MOST_SCALE_BYTES = 128

# vLLM also keeps tensors, such as views of its weights, in plain attributes.
REGISTRIES = PARAMETERS, BUFFERS, ATTRIBUTES


def unfilled(model: Any) -> set[Place]:
    return {place for place, _, tensor in places_of(model, REGISTRIES) if tensor.is_meta}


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
    return model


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


def scalars_of(lease: Lease) -> set[tuple[str, str]]:
    """The modules' numbers and flags that loading has set, by name."""
    rows = json.loads(lease.files()[DESCRIPTION])["scalars"]
    return {(f"{prefix}.{key}".lstrip("."), repr(value)) for prefix, key, value in rows}


def fill(model: Any, model_config: Any, binding: Binding) -> set[str]:
    """Give an empty model the shard. Returns the tensors that vLLM has derived others from."""
    weights = binding.weights
    described = json.loads(weights.lease.files()[DESCRIPTION])
    if described["modules"] != outline(model):
        raise IncompatibleError(
            f"{weights.lease.model.name} was made by an engine with other layers or kernels; "
            "give both engines the same options and libraries, or unload it"
        )
    nodes = {Place(*place): node for *place, node in described["tensors"]}
    storages = {name: weights.storage_key(index) for name, index in binding.indices.items()}
    named = [(place.registry, node[1]) for place, node in nodes.items() if node]
    of_parameters = {storages.get(name) for registry, name in named if registry == PARAMETERS}
    buffers = {name for registry, name in named if registry == BUFFERS}
    shared: dict[str, torch.Tensor] = {}
    private: dict[str, torch.Tensor] = {}

    def tensor_named(name: str) -> torch.Tensor:
        _, _, size = storages[name]
        if size <= _MOST_SCALE_BYTES or (name in buffers and storages[name] not in of_parameters):
            return private.setdefault(name, binding.private(name))
        return shared.setdefault(name, binding.shared(name))

    rebuilder = Rebuilder(model, tensor_named, weights.device)
    for place, node in nodes.items():
        if node is not None:
            place.put(model, rebuilder.value(node))
    watched = Watched(shared, private)
    with set_default_torch_dtype(model_config.dtype), weights_already_processed(), watched:
        process_weights_after_loading(model, model_config, weights.device)
    derived_from = watched.derived_from()
    for prefix, key, value in described["scalars"]:
        vars(model.get_submodule(prefix))[key] = value
    _drop_consumed(model, nodes)
    binding.count_rest(dense_slots(model).values())
    binding.report()
    return derived_from


def _drop_consumed(model: Any, nodes: dict[Place, Any]) -> None:
    """What the builder's processing used up has no values here either."""
    for place in unfilled(model):
        if place not in nodes:
            place.clear(model)
        elif nodes[place] is None:
            place.put(model, None)
    if left := sorted(place.name for place in unfilled(model)):
        raise IncompatibleError(
            f"vLLM leaves {render.some(left, 4)} without values when the weights are already "
            "processed, so this model cannot be shared; use another --load-format"
        )


class Watched(dispatch.TorchDispatchMode):
    """Drops writes that would change no shared tensor, refuses others, and follows the reads.

    On processed weights, vLLM's last loading step mostly chooses kernels. But some layers also
    write their result over itself, which would fault, and some compute further tensors, which an
    update would leave behind.
    """

    def __init__(self, shared: dict[str, torch.Tensor], private: dict[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._read_only = {_address(each): name for name, each in shared.items()}
        self._hosted = self._read_only | {_address(each): name for name, each in private.items()}
        self._hosted.pop(0, None)
        # A storage's Python object lasts as long as the storage.
        self._origins = weakref.WeakKeyDictionary[torch.UntypedStorage, set[str]]()
        self._in_numbers: set[str] = set()

    def derived_from(self) -> set[str]:
        """The names of the hosted tensors whose values have gone into something private."""
        gc.collect()
        return self._in_numbers.union(*self._origins.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = getattr(func, SCHEMA)
        arguments, kwargs = schema.arguments, kwargs or {}
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        writing = (each.name for each in arguments if each.alias_info and each.alias_info.is_write)
        written = _tensors([given.get(name) for name in writing])
        if torch.Tag.inplace_view in func.tags:
            written = []
        read = set[str]().union(*map(self._origins_of, _tensors((args, kwargs))))

        originals = {id(each): each for each in written if _address(each) in self._read_only}
        spares = {key: each.clone() for key, each in originals.items()}
        args, kwargs = pytree.tree_map(lambda each: spares.get(id(each), each), (args, kwargs))
        result = func(*args, **kwargs)
        for key, original in originals.items():
            if not are_same(original, spares[key]):
                raise IncompatibleError(
                    f"vLLM changes {self._read_only[_address(original)]} in each engine, so this "
                    "model cannot be shared; use another --load-format"
                )
        back = {id(spares[key]): original for key, original in originals.items()}
        result = pytree.tree_map(lambda each: back.get(id(each), each), result)

        name = schema.name.partition("::")[2]
        if name == "_local_scalar_dense":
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


def are_same(*pair: torch.Tensor) -> bool:
    """Bit for bit, so that NaN equals itself."""
    if len({(each.dtype, each.shape, each.device) for each in pair}) > 1:
        return False
    left, right = (each.detach().reshape(-1).contiguous().view(torch.uint8) for each in pair)
    return left.equal(right)
