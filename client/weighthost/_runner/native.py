"""Constructing torch's AOTInductor runner, by each route, on constants that it does not own.

This is written for the runners of torch 2.11 to 2.14. tests/client/test_routes.py runs each route.
"""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Iterator
from typing import Any

from weighthost._common import torch_private
from weighthost._common.torch import torch
from weighthost._protocol.manifest import Runner
from weighthost._runner.files import RunnerFiles
from weighthost._runner.options import Options
from weighthost._segments.cuda import Gpu
from weighthost.errors import IncompatibleError, OutOfMemoryError

# A process that is stopped during its turn must not hold up the others' attaches and updates.
_TURN_SECONDS = 10.0

Constants = dict[str, "torch.Tensor"]


def construct(
    name: str,
    runner: Runner,
    files: RunnerFiles,
    constants: Constants,
    gpu: Gpu | None,
    options: Options,
) -> Any:
    """A runner that reads `constants` in place.

    The runner leaks a reference to each tensor, which even deleting the runner does not drop.
    """
    aoti = torch_private.aoti()
    arguments: list[object] = [files.library, options.num_runners]
    if gpu is not None:
        arguments += [str(gpu), files.directory]
    if runner.route == "constructor":
        _check_constructor_route(name, gpu, options)
        arguments.append(constants)
    elif gpu is not None and options.run_single_threaded:
        arguments.append(True)
    kind = aoti.AOTIModelContainerRunnerCpu if gpu is None else aoti.AOTIModelContainerRunnerCuda

    with _turn(files) if runner.route == "swapped" else contextlib.nullcontext():
        try:
            native = kind(*arguments)
            if runner.route != "private":
                _check_constants(name, native, runner)
            if runner.route not in ("private", "constructor"):
                _hand_over(native, constants, gpu, swap=runner.route == "swapped")
        except (RuntimeError, OSError) as error:
            cause = str(error).partition("\n")[0]
            if "out of memory" in cause:
                raise OutOfMemoryError(f"there is no room for {name}'s runner: {cause}") from error
            raise IncompatibleError(
                f"{name} does not start under torch {torch.__version__}: {cause}; run it with the "
                "torch that compiled it, or compile it again with this one"
            ) from error
    return native


def _hand_over(native: Any, constants: Constants, gpu: Gpu | None, *, swap: bool) -> None:
    # Before 2.13 a runner on a GPU refuses a CPU constant, but runs with one. The runner keeps
    # the tensor object itself, so the tensor need be on the GPU only while the runner checks it.
    on_host = [(each, each.detach()) for each in constants.values() if gpu and each.is_cpu]
    if on_host and torch.__version__ >= (2, 13):  # type: ignore[operator]
        on_host = []
    for tensor, _ in on_host:
        tensor.data = tensor.new_empty(0, device=str(gpu))
    native.update_constant_buffer(constants, swap, True, True)
    if swap:
        native.swap_constant_buffer()
        native.free_inactive_constant_buffer()
    for tensor, view in on_host:
        tensor.data = view
    if on_host:
        # Any update makes the runner read every constant's address again.
        native.update_constant_buffer({}, False, False, True)


@contextlib.contextmanager
def _turn(files: RunnerFiles) -> Iterator[None]:
    """One process at a time, since each has a private copy until the block ends."""
    with open(files.library, "rb") as library:
        end = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < end:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(library, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.005)
        yield


def _check_constructor_route(name: str, gpu: Gpu | None, options: Options) -> None:
    if torch.__version__ < (2, 14):  # type: ignore[operator]
        raise IncompatibleError(
            f"{name} was compiled with torch 2.14 or later, and this is {torch.__version__}; "
            "run it with the torch that compiled it"
        )
    if gpu is not None and options.run_single_threaded:
        raise IncompatibleError(
            f"{name} takes the constructor route, on which torch has no run_single_threaded; "
            "attach without that option"
        )


def _check_constants(name: str, native: Any, runner: Runner) -> None:
    """A missing or misnamed constant would be a segmentation fault at the first call."""
    listed = {constant.key for constant in runner.constants}.union(runner.folded)
    if odd := listed.symmetric_difference(native.get_constant_names_to_original_fqns()):
        raise IncompatibleError(
            f"{name}'s library and its source disagree about the constants {sorted(odd)[:5]}; "
            "compile the package again"
        )


def may_write(operator: str, argument: str | None) -> bool:
    """Whether the operator's schema lets it write or alias that argument (any, for None)."""
    namespace, _, rest = operator.partition("::")
    packet, _, overload = rest.partition(".")
    try:
        schema = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    except AttributeError:
        raise IncompatibleError(
            f"the model calls the operator {operator}, which is not registered in this process; "
            "import the module that defines it before attaching"
        ) from None
    return any(
        parameter.alias_info is not None and argument in (None, parameter.name)
        for parameter in getattr(schema, torch_private.SCHEMA).arguments
    )
