"""A package's compiled code, bound to shared weights and callable like the exported module.

This is written for the runners of torch 2.11 to 2.14. tests/client/test_routes.py runs each route.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import time
from collections.abc import Iterator
from typing import Any

from weighthost._common import arguments, fork, torch_private
from weighthost._common.torch import torch
from weighthost._common.torch_private import pytree
from weighthost._protocol.manifest import Runner
from weighthost._protocol.record import record
from weighthost._runner.files import RunnerFiles
from weighthost._segments.cuda import Gpu
from weighthost._weights import release
from weighthost._weights.views import Weights
from weighthost.errors import IncompatibleError, OutOfMemoryError, UsageError

Constants = dict[str, "torch.Tensor"]


@record
class Options:
    """The stock loader's options, which `attach` and `load_package` take too."""

    model_name: str | None
    run_single_threaded: bool
    num_runners: int
    device_index: int

    def __post_init__(self) -> None:
        arguments.check(**vars(self))
        if self.num_runners < 1:
            raise UsageError(f"num_runners must be 1 or more, not {self.num_runners}")
        if self.run_single_threaded and self.num_runners != 1:
            raise UsageError("run_single_threaded needs num_runners=1")


class Program:
    """Lives until the last call that is using it has returned."""

    def __init__(self, runner: Runner, weights: Weights, options: Options) -> None:
        self._gpu = gpu = weights.gpu
        tensors = weights.manifest.tensors
        self._entries = {c.key: (tensors[c.tensor].name, c.tensor) for c in runner.constants}
        self._constants: Constants = {}

        owned = contextlib.ExitStack()
        release.when_unreachable(self, gpu, owned.close)
        # The runner sits in a list so that the release, not this object, decides when it goes.
        self._native: list[Any] = []
        owned.callback(_detach, self._native, self._constants, weights)

        self._copies = weights.copies()
        self._private: set[str] = set()
        for constant in runner.constants:
            storage = weights.storage(constant.tensor)
            if (
                constant.private
                or weights.is_private(constant.tensor)
                or any(_may_write(use.operator, use.argument) for use in constant.uses)
            ):
                # As with the stock loader, no two constants that are written have one storage.
                storage = weights.clone(constant.tensor)
                self._private.add(constant.key)
            self._constants[constant.key] = weights.view(constant.tensor, storage)

        with contextlib.ExitStack() as starting:
            # Kernels are read on first use. On the CPU there are none, and nothing is left behind.
            owner = starting if gpu is None else owned
            files = owner.enter_context(RunnerFiles(runner, weights.lease.fds))
            if gpu is None:
                fork.protect_openmp()
            else:
                starting.enter_context(torch.cuda.device(gpu.index))
                if self._private:
                    # The first call may come on another stream than the one that copied.
                    torch.cuda.current_stream().synchronize()
            self._native.append(_construct(runner, files, self._constants, weights, options))

    @functools.cached_property
    def _signature(self) -> Signature:
        # Not before the first call: the classes that it names may be imported after attaching.
        return Signature(self._native[0].get_call_spec())

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, gpu = self._signature, self._gpu
        inputs = signature.flatten(args, kwargs)
        if gpu is None or torch.cuda.current_device() == gpu.index:
            return signature.unflatten(self._native[0].run(inputs))
        # The runner takes the current stream of the current device.
        with torch.cuda.device(gpu.index):
            return signature.unflatten(self._native[0].run(inputs))

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The runner keeps its constants' addresses, so a writer of a shared one is apart."""
        state = {}
        for key, tensor in self._constants.items():
            name, index = self._entries[key]
            state[name] = tensor.detach() if key in self._private else self._copies.view(index)
        return state


def _detach(runners: list[Any], constants: Constants, weights: Weights) -> None:
    """`weights` is an argument only to keep the lease alive, even if there are no constants."""
    runners.clear()
    # The runner has leaked a reference to each tensor, which must not keep a segment mapped.
    for tensor in constants.values():
        tensor.set_(tensor.new_empty(0).untyped_storage())


def _construct(
    runner: Runner, files: RunnerFiles, constants: Constants, weights: Weights, options: Options
) -> Any:
    """A runner that reads `constants` in place.

    The runner leaks a reference to each tensor, which even deleting the runner does not drop.
    """
    name, gpu, aoti = weights.lease.model.name, weights.gpu, torch_private.aoti()
    parameters: list[object] = [files.library, options.num_runners]
    if gpu is not None:
        parameters += [str(gpu), files.directory]
    if runner.route == "constructor":
        _check_constructor_route(name, gpu, options)
        parameters.append(constants)
    elif gpu is not None and options.run_single_threaded:
        parameters.append(True)
    kind = aoti.AOTIModelContainerRunnerCpu if gpu is None else aoti.AOTIModelContainerRunnerCuda

    with _turn(files) if runner.route == "swapped" else contextlib.nullcontext():
        try:
            native = kind(*parameters)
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
def _turn(files: RunnerFiles, most_seconds: float = 10.0) -> Iterator[None]:
    """One process at a time, since each has a private copy until the block ends.

    A process that is stopped during its turn must not hold up the others' attaches and updates.
    """
    with open(files.library, "rb") as library:
        end = time.monotonic() + most_seconds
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


def _may_write(operator: str, argument: str | None) -> bool:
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


class Signature:
    """From a call's arguments to a runner's flat tensors, and from its results back."""

    def __init__(self, call_spec: list[str]) -> None:
        try:
            self._inputs, self._outputs = map(pytree.treespec_loads, call_spec)
        except (NotImplementedError, ImportError, AttributeError) as error:
            raise IncompatibleError(
                f"the model takes or returns a class that this process does not know ({error}); "
                "import the module that defines and registers the class before attaching"
            ) from None
        self._keywords: list[str] = self._inputs.child(1).context
        self._one_output = self._outputs.is_leaf()

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if not (kwargs or self._keywords) and all(isinstance(arg, torch.Tensor) for arg in args):
            return list(args)
        if kwargs.keys() != set(self._keywords):
            raise UsageError(
                f"the model was exported with the keywords {self._keywords}, "
                f"but was called with {list(kwargs)}"
            )
        call = (args, {keyword: kwargs[keyword] for keyword in self._keywords})
        try:
            # By key, so that a dictionary in another order does not swap its tensors.
            leaves = self._inputs.flatten_up_to(call)
        except ValueError:
            # The stock loader also takes, say, a list where a tuple was exported.
            leaves = pytree.tree_leaves(call)
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def unflatten(self, outputs: list[torch.Tensor]) -> Any:
        if self._one_output and len(outputs) == 1:
            return outputs[0]
        return pytree.tree_unflatten(outputs, self._outputs)
