"""What a parent has to know of particular libraries."""

import contextlib
import functools
import importlib
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

# What libraries such as torchao ask while they are imported. Each answer starts CUDA or NVML, and
# the children of a process that has started CUDA cannot use it.
_QUESTIONS = {
    "torch.cuda": ("is_available", "device_count", "get_device_capability", "get_device_name"),
    "torch.utils._triton": ("has_triton",),
}


def prepare() -> None:
    """Do, after an import, what each child would do soon."""
    if "torch" in sys.modules:
        importlib.import_module("weighthost._run.install")
        importlib.import_module("weighthost._common.fork").protect_openmp()
        if sys.modules["torch"].version.cuda:
            importlib.import_module("weighthost._weights.guard").register_kernels()
    # The first call builds a table, which takes over half of a small model's `from_pretrained`.
    conversions = sys.modules.get("transformers.conversion_mapping")
    if conversions:
        conversions.get_checkpoint_conversion_mapping("")


def randomness() -> dict[str, object]:
    """The states of NumPy's and torch's generators."""
    states: dict[str, object] = {}
    if "numpy.random" in sys.modules:
        states["numpy"] = pickle.dumps(sys.modules["numpy.random"].get_state())
    if "torch" in sys.modules:
        states["torch"] = sys.modules["torch"].get_rng_state().tolist()
    return states


def reseed() -> None:
    """`random` does this itself after a fork, and CUDA's generators are made when CUDA starts."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "multiprocessing.process" in sys.modules:
        sys.modules["multiprocessing.process"].current_process().authkey = os.urandom(32)


def answer_in_forks(undo: contextlib.ExitStack, sought: str) -> None:
    """Have a fork answer each question, until `undo` is closed. `sought` is being imported.

    The functions get other code and are not replaced, since torch.compile knows them by identity.
    """
    for module, names in _QUESTIONS.items():
        # Or a library could import it and ask at once, with no further import in between.
        if module != sought and hasattr(sys.modules.get("torch"), "compile"):
            importlib.import_module(module)
        for name in names:
            function = getattr(sys.modules.get(module), name, None)
            function = getattr(function, "__wrapped__", function)
            if function is None or function.__code__ is _redirected.__code__:
                continue
            original = types.FunctionType(
                function.__code__, function.__globals__, name, function.__defaults__
            )
            for attribute in ("__code__", "__kwdefaults__"):
                undo.callback(setattr, function, attribute, getattr(function, attribute))
            function.__code__ = _redirected.__code__
            function.__kwdefaults__ = {"_to": functools.partial(_in_fork, original, os.getpid())}


def _redirected(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


def _in_fork(function: Callable[..., Any], parent: int, /, *args: Any, **kwargs: Any) -> Any:
    if os.getpid() != parent:
        return function(*args, **kwargs)
    os.environ.get("CUDA_VISIBLE_DEVICES")  # So that it counts as read.
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.write(writer, pickle.dumps((function(*args, **kwargs), None)))
        except Exception as error:
            os.write(writer, pickle.dumps((None, error)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        value, failure = pickle.loads(pipe.read())
    os.waitpid(pid, 0)
    if failure:
        raise failure
    return value
