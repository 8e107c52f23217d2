"""Asking transformers and diffusers what they make of a checkpoint that has a config.json.

Only the libraries' own classes are used. A repository's code is never imported, and the hub is
switched off meanwhile.
"""

import contextlib
import dataclasses
import mmap
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from weighthost._common.staying import staying_class
from weighthost._common.torch import torch
from weighthost._protocol.names import FLOAT_DTYPES
from weighthostd.loader.contents import Bytes, Storage, View
from weighthostd.loader.copies.copying import read
from weighthostd.loader.spans import Span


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

    from unittest import mock

    class EnoughError(Exception):
        pass

    with _asking():
        cls, settings = _class_of(config)
        if not hasattr(cls, "_finalize_model_loading"):
            return _dtypes_before_5(cls, settings, views, dtype)
        tensors = {v.name: torch.empty(v.shape, dtype=_dtype(v), device="meta") for v in views}
        given = {name: each.as_subclass(staying_class(torch)) for name, each in tensors.items()}
        # Relies on the step of this name, which would allocate every tensor that was not given.
        stop = mock.patch.object(cls, "_finalize_model_loading", side_effect=EnoughError)
        with stop, contextlib.suppress(EnoughError):
            cls.from_pretrained(
                None, config=settings, state_dict=given, dtype=getattr(torch, dtype)
            )
    asked = {name: each.wanted for name, each in given.items()}
    return {name: _name(each) for name, each in asked.items() if each and each.is_floating_point}


def _dtypes_before_5(cls: Any, settings: Any, views: Sequence[View], dtype: str) -> dict[str, str]:
    """transformers 4 cannot be stopped before it allocates, so this reads the model's two lists."""
    with torch.device("meta"):
        model = cls._from_config(settings, dtype=getattr(torch, dtype))
    kept = [*(model._keep_in_fp32_modules or ())] * (dtype == "float16")
    kept += [*(model._keep_in_fp32_modules_strict or ())] * (dtype != "float64")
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
        if not hasattr(cls, "_finalize_model_loading"):
            raise LookupError("that takes its version 5")
        tensors = {view: _mapped(view) for view in views}
        given = {
            view.name: each.as_subclass(staying_class(torch)) for view, each in tensors.items()
        }
        model, report = cls.from_pretrained(
            None, config=settings, state_dict=given, dtype=torch.float32, output_loading_info=True
        )
    saved = {k: v for k, v in model.state_dict().items() if k not in report["missing_keys"]}
    persistent = model.state_dict().keys()
    computed = {k: v for k, v in model.named_buffers(remove_duplicate=False) if k not in persistent}
    known = {_form(tensor): view for view, tensor in tensors.items()}
    found: tuple[list[View], list[View]] = [], []
    for name, tensor in (saved | computed).items():
        short = name.removeprefix(f"{model.base_model_prefix}.")
        shown = short if short in wanted and name not in wanted else name
        if name in saved or shown in wanted:
            if _form(tensor) not in known:
                known[_form(tensor)] = _in_memory(tensor.detach().contiguous())
            found[name in computed].append(dataclasses.replace(known[_form(tensor)], name=shown))
    return found


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    import logging
    from unittest import mock

    try:
        with (
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            warnings.catch_warnings(action="ignore"),
            contextlib.ExitStack() as quiet,
        ):
            logging.disable(logging.ERROR)  # The libraries' reports would go to the daemon's log.
            quiet.callback(logging.disable, logging.NOTSET)
            yield
    except Exception as error:
        raise NoAnswerError(" ".join(str(error).split())[:200] or repr(error)) from None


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


def _form(tensor: Any) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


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
