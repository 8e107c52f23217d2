"""Asking transformers and diffusers what they make of a checkpoint that has a config.json.

Only the libraries' own classes are used. A repository's code is never imported, and the hub is
switched off meanwhile.
"""

import contextlib
import dataclasses
import logging
import mmap
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from weighthost._common import render
from weighthost._common.patches import replace
from weighthost._common.torch import torch
from weighthost._common.transformers import LAST_STEP, form_of, translate, wanted_dtypes
from weighthost._protocol.names import FLOAT_DTYPES
from weighthost._segments.spans import Bytes, Span, read
from weighthostd.loader.contents import Storage, View


class NoAnswerError(Exception):
    """The library is not installed, does not know the model, or fails on it."""


def owner(config: Any) -> str | None:
    """The library that wrote this config.json."""
    if not isinstance(config, dict):
        return None
    if "_class_name" in config:
        return "diffusers"
    return "transformers" if "model_type" in config else None


def dtypes_for(config: dict[str, Any], views: Sequence[View], dtype: str) -> dict[str, str]:
    """By name, the dtype that `from_pretrained(dtype=)` gives each of the tensors that it takes."""
    if owner(config) == "diffusers":
        with _asking():
            import diffusers

            kept = getattr(diffusers, config["_class_name"])._keep_in_fp32_modules or ()
        kept = {kept} if isinstance(kept, str) else set(kept)
        return {v.name: "float32" if kept & {*v.name.split(".")} else dtype for v in views}

    with _asking():
        cls, settings = _class_of(config)
        if not hasattr(cls, LAST_STEP):
            return _dtypes_before_5(cls, settings, views, dtype)
        tensors = {v.name: torch.empty(v.shape, dtype=_dtype(v), device="meta") for v in views}
        wanted = wanted_dtypes(cls, settings, tensors, getattr(torch, dtype))
    return {name: _name(each) for name, each in wanted.items() if each.is_floating_point}


def _dtypes_before_5(cls: Any, settings: Any, views: Sequence[View], dtype: str) -> dict[str, str]:
    """transformers 4 cannot be stopped before it allocates, so this reads the model's two lists."""
    with torch.device("meta"):
        model = cls._from_config(settings, dtype=getattr(torch, dtype))
    kept: list[str] = []
    if dtype == "float16":
        kept += model._keep_in_fp32_modules or ()
    if dtype != "float64":
        kept += model._keep_in_fp32_modules_strict or ()
    built = {name: _name(each.dtype) for name, each in model.state_dict().items()}
    return {
        view.name: "float32"
        if any(f".{module}." in f".{view.name}." for module in kept)
        else built.get(view.name, dtype)
        for view in views
        if built.get(view.name, dtype) in FLOAT_DTYPES
    }


def as_loaded(
    config: dict[str, Any], views: Sequence[View], wanted: Collection[str]
) -> tuple[list[View], list[View]]:
    """The state_dict of the model that transformers loads from `views`, and its other buffers.

    Tensors that transformers only renames or ties still lie in the file. The others are in this
    process's memory. The other buffers, and names without the base model's prefix, come only where
    they are `wanted`.
    """
    with _asking():
        cls, settings = _class_of(config)
        if not hasattr(cls, LAST_STEP):
            raise LookupError("that takes its version 5")
        checkpoint = {view.name: _mapped(view) for view in views}
        loaded = translate(cls, settings, checkpoint, torch.float32)
    known = {form_of(checkpoint[view.name]): view for view in views}

    def shown(name: str) -> str:
        short = name.removeprefix(f"{cls.base_model_prefix}.")
        return short if short in wanted and name not in wanted else name

    def view_of(name: str, tensor: Any) -> View:
        if form_of(tensor) not in known:
            known[form_of(tensor)] = _in_memory(tensor.detach().contiguous())
        return dataclasses.replace(known[form_of(tensor)], name=shown(name))

    saved = [view_of(name, tensor) for name, tensor in loaded.saved.items()]
    computed = [view_of(n, tensor) for n, tensor in loaded.computed.items() if shown(n) in wanted]
    return saved, computed


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    logging.disable(logging.ERROR)  # The libraries' reports would go to the daemon's log.
    try:
        from huggingface_hub import constants

        with replace(constants, "HF_HUB_OFFLINE", True), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise NoAnswerError(render.one_line(str(error))[:200] or repr(error)) from None
    finally:
        logging.disable(logging.NOTSET)


def _class_of(config: dict[str, Any]) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise LookupError(f"it does not know the model type {config['model_type']}")
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_harmless(config))
    for name in config.get("architectures") or ():
        cls = getattr(transformers, name, None)
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
            return cls, settings
    cls = transformers.MODEL_MAPPING[type(settings)]
    return cls[0] if isinstance(cls, tuple | list) else cls, settings


def _harmless(config: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that name code: a repository's, a kernel's, or a quantiser's."""
    return {
        key: _harmless(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("auto_map", "quantization_config") and "_implementation" not in key
    }


def _dtype(view: View) -> Any:
    return getattr(torch, view.dtype)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _mapped(view: View) -> Any:
    """The file's pages are read only if transformers computes with the tensor."""
    span = view.storage.span
    if not view.size:
        return torch.empty(view.shape, dtype=_dtype(view))
    if isinstance(span, Span):
        span = span.on_disk()
        skipped = span.offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            span.fd, skipped + span.size, access=mmap.ACCESS_COPY, offset=span.offset - skipped
        )
        data: Any = memoryview(pages)[skipped:]
    else:
        data = read(span)
    flat = torch.frombuffer(data, dtype=_dtype(view), count=span.size // _dtype(view).itemsize)
    return flat.as_strided(view.shape, view.strides, view.storage_offset)


@dataclass(frozen=True, eq=False)
class _InMemory:
    data: Any

    @property
    def size(self) -> int:
        return len(self.data)

    def part(self, offset: int, size: int) -> Bytes:
        return _InMemory(self.data[offset : offset + size])

    def read_into(self, buffer: memoryview) -> None:
        if self.size:
            torch.frombuffer(buffer, dtype=torch.uint8, count=self.size).copy_(self.data)


def _in_memory(tensor: Any) -> View:
    storage = Storage(_InMemory(tensor.flatten().view(torch.uint8)))
    return View("", storage, _name(tensor.dtype), tuple(tensor.shape), tensor.stride())
