"""`module.to(...)` on shared parameters: one process converts them, and the others attach."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from weighthost._common.background import Background
from weighthost._common.torch import torch
from weighthost._eager.figures import Mark, mark_of
from weighthost._eager.slots import weights_of
from weighthost._eager.tensors import assign, is_dense, is_wrapper
from weighthost._segments import cuda
from weighthost._share import builds
from weighthost._share.attached_build import Build
from weighthost._share.content import intact_marks
from weighthost._share.options import Options
from weighthost._weights import guard
from weighthost._weights.devices import gpu_named


class Conversion(NamedTuple):
    """What `Module.to` is asked for. None leaves that as it is."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    memory_format: torch.memory_format | None = None

    def form_of(self, tensor: torch.Tensor) -> tuple[torch.device, torch.dtype, tuple[int, ...]]:
        device = self.device or tensor.device
        if device.type == "cuda" and (device.index is None):
            device = torch.device("cuda", torch.cuda.current_device())
        dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
        strides = tensor.stride()
        if self.memory_format and tensor.dim() in (4, 5):
            example = torch.empty_like(tensor, device="meta")
            strides = example.to(memory_format=self.memory_format).stride()
        return torch.device("cpu") if device.type == "cpu" else device, dtype, strides

    def changes(self, module: torch.nn.Module) -> bool:
        dense = (each for each in module.parameters() if is_dense(each) or is_wrapper(each))
        return any(map(self.alters, dense))

    def casts(self, module: torch.nn.Module) -> bool:
        dtypes = {each.dtype for each in module.parameters() if each.is_floating_point()}
        return self.dtype is not None and bool(dtypes - {self.dtype})

    def alters(self, tensor: torch.Tensor) -> bool:
        # The first test spares `form_of`, which waits for CUDA to start.
        moves = self.device is not None and self.device.type != tensor.device.type
        return moves or self.form_of(tensor) != Conversion().form_of(tensor)

    def start_driver(self, module: torch.nn.Module) -> None:
        """A move to a GPU needs a context, which can start while the tensors are looked at."""
        device = self.device
        if device is None or device.type != "cuda" or torch.cuda.is_initialized():
            return

        def start() -> None:
            gpus = cuda.gpus()
            # Of several, the current GPU is a matter of the program's thread.
            if device.index is not None or len(gpus) == 1:
                gpus[device.index or 0].make_current()

        # Moving a module without parameters does not start CUDA, and the program may yet fork.
        if next(module.parameters(), None) is not None:
            Background(start).wait(0)


def convert(module: torch.nn.Module, conversion: Conversion, options: Options) -> list[Build]:
    """Convert the plain parameters whose origin is known, which then is the key.

    So a further process reads nothing, and allocates nothing. The caller converts the rest.
    """
    if conversion.device is not None and conversion.device.type not in ("cpu", "cuda"):
        return []
    # A class with an `_apply` of its own may convert otherwise, or keep some tensors as they are.
    unusual = [each for each in module.modules() if _has_own_apply(each)]
    if torch.__future__.get_overwrite_module_params_on_conversion():
        unusual = [module]
    left = {id(parameter) for each in unusual for parameter in each.parameters()}
    slots = {
        name: slot
        for name, slot in weights_of(module).items()
        if type(slot.tensor) is torch.nn.Parameter and slot.tensor.grad is None
        if slot.tensor.numel() and id(slot.tensor) not in left and conversion.alters(slot.tensor)
    }
    groups: dict[torch.device, dict[str, Mark]] = {}
    intact = intact_marks(slots)
    if intact and conversion.device is not None and guard.is_needed(conversion.device):
        guard.prepare()  # While CUDA may still be starting.
    for name, mark in intact.items():
        if mark.origin:
            groups.setdefault(conversion.form_of(slots[name].tensor)[0], {})[name] = mark
    stem, taken = builds.stem_of(module), []
    for device, marks in groups.items():
        tensors = {name: slots[name].tensor for name in marks}
        if build := _converted(stem, tensors, marks, conversion, device, options):
            taken.append(build)
    return taken


def _has_own_apply(module: torch.nn.Module) -> bool:
    return getattr(module._apply, "__func__", None) is not torch.nn.Module._apply


def _converted(
    stem: str,
    tensors: Mapping[str, torch.Tensor],
    marks: dict[str, Mark],
    conversion: Conversion,
    device: torch.device,
    options: Options,
) -> Build | None:
    def make() -> builds.Made:
        for tensor in tensors.values():
            _, dtype, _ = conversion.form_of(tensor)
            layout = conversion.memory_format if tensor.dim() in (4, 5) else None
            layout = layout or torch.preserve_format
            assign(tensor, tensor.detach().to(device, dtype, memory_format=layout))
        return builds.Made(tensors)

    forms, moved = [], {}
    for name, each in tensors.items():
        form = str(each.dtype), each.shape, each.stride(), each.storage_offset()
        forms.append((name, marks[name].origin, form))
        is_whole = each.nbytes == each.untyped_storage().nbytes()
        if is_whole and conversion.form_of(each)[1:] == (each.dtype, each.stride()):
            moved[name] = marks[name].origin
    # Further processes pass through the same build on the host, so that one stays.
    owners = {mark.owner for name, mark in marks.items() if tensors[name].is_cpu}
    marks.clear()
    values = forms, str(conversion.dtype), str(conversion.memory_format)
    size = sum(each.numel() * conversion.form_of(each)[1].itemsize for each in tensors.values())
    key = builds.Key(stem, gpu_named(stem, device), values, size)
    build = builds.get_or_build(key, make, options)
    if build:
        build.binding.weights.synchronize()  # Queued work may be reading the memory that is freed.
        for name, tensor in tensors.items():
            # As on stock, the tensor leaves its aliases behind.
            assign(tensor, build.tensor(name))
            # A move keeps the bytes, and so their origin: each trip then has the key of the last.
            if name in moved and (mark := mark_of(tensor)):
                mark.origin = moved[name]
        for owner in owners:
            if isinstance(owner, Build):
                build.kept += owner.kept or [owner]
    return build
