"""Building vLLM's model without weights, and giving it a hosted shard."""

from __future__ import annotations

import enum
import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._eager import figures
from weighthost._eager.description import Rebuilder
from weighthost._eager.empty import empty_parameters
from weighthost._rpc.lease import Lease
from weighthost._weights.views import Weights
from weighthost.errors import IncompatibleError
from weighthost.integrations._vllm import processing

DESCRIPTION = "weighthost-vllm.json"

# vLLM writes scales in place, and so each engine has its own. A weight is far larger.
_MOST_SCALE_BYTES = 128


class Place(NamedTuple):
    """Where a module keeps a tensor."""

    prefix: str
    registry: str
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.prefix}.{self.attribute}".lstrip(".")

    def table(self, model: Any) -> dict[str, Any]:
        table: dict[str, Any] = getattr(model.get_submodule(self.prefix), self.registry)
        return table

    def is_transient(self, model: Any) -> bool:
        """Whether it is a buffer that no checkpoint holds."""
        return self.attribute in model.get_submodule(self.prefix)._non_persistent_buffers_set


def places(model: Any) -> Iterator[tuple[Place, torch.Tensor | None]]:
    for prefix, module in model.named_modules():
        for registry in ("_parameters", "_buffers", "__dict__"):
            for attribute, value in [*getattr(module, registry).items()]:
                if registry != "__dict__" or isinstance(value, torch.Tensor):
                    yield Place(prefix, registry, attribute), value


def unfilled(model: Any) -> set[Place]:
    return {place for place, tensor in places(model) if tensor is not None and tensor.is_meta}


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


def adopt(model: Any, model_config: Any, weights: Weights) -> tuple[object, set[str]]:
    """Returns what owns the private copies, and the tensors that vLLM has derived others from."""
    described = json.loads(weights.lease.files()[DESCRIPTION])
    if described["modules"] != outline(model):
        raise IncompatibleError(
            f"{weights.lease.model.name} was made by an engine with other layers or kernels; "
            "give both engines the same options and libraries, or unload it"
        )
    indices = {entry.name: index for index, entry in enumerate(weights.manifest.tensors)}
    nodes = {Place(*place): node for *place, node in described["tensors"]}
    parameters = {node[1] for at, node in nodes.items() if node and at.registry == "_parameters"}
    weighty = {weights.storage_key(index) for name, index in indices.items() if name in parameters}
    buffers = {node[1] for at, node in nodes.items() if node and at.registry == "_buffers"}
    copies, report = weights.copies(), figures.Figures(weights)
    shared: dict[str, torch.Tensor] = {}
    private: dict[str, torch.Tensor] = {}
    seen = set()

    def tensor_named(name: str) -> torch.Tensor:
        key = _, _, size = weights.storage_key(index := indices[name])
        counted = 0 if key in seen else size
        seen.add(key)
        if size <= _MOST_SCALE_BYTES or (name in buffers and key not in weighty):
            report.keep_private(name, counted, figures.MAY_BE_WRITTEN)
            return private.setdefault(name, copies.view(index))
        report.shared[name] = counted
        return shared.setdefault(name, weights.view(index))

    rebuilder = Rebuilder(model, tensor_named, weights.device)
    for place, node in nodes.items():
        if node is not None:
            _put(model, place, rebuilder.value(node))
    derived_from = processing.finish(model, model_config, weights.device, shared, private)
    for prefix, key, value in described["scalars"]:
        vars(model.get_submodule(prefix))[key] = value
    _drop_consumed(model, nodes)
    hosted = {each.untyped_storage().data_ptr() for each in (shared | private).values()}
    for name, each in (*model.named_parameters(), *model.named_buffers()):
        if each.untyped_storage().data_ptr() not in hosted:
            report.keep_private(name, each.nbytes, figures.NOT_HOSTED)
    report.report()
    return copies, derived_from


def _put(model: Any, place: Place, tensor: torch.Tensor) -> None:
    for registry in {"_parameters", "_buffers", "__dict__"} - {place.registry}:
        place._replace(registry=registry).table(model).pop(place.attribute, None)
    place.table(model)[place.attribute] = tensor


def _drop_consumed(model: Any, nodes: dict[Place, Any]) -> None:
    """What the builder's processing used up has no values here either."""
    for place in unfilled(model):
        if place not in nodes:
            del place.table(model)[place.attribute]
        elif nodes[place] is None:
            place.table(model)[place.attribute] = None
    if left := sorted(place.name for place in unfilled(model)):
        raise IncompatibleError(
            f"vLLM leaves {render.some(left, 4)} without values when the weights are already "
            "processed, so this model cannot be shared; use another --load-format"
        )
