"""The ways to get a model: by its name, and by its file."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence

from weighthost._common import arguments
from weighthost._common.read_write_lock import Entry
from weighthost._common.torch import torch
from weighthost._model.attached_model import AttachedModel, note_news
from weighthost._model.group import Group, refresh_all
from weighthost._model.mapped_version import MappedVersion
from weighthost._model.model import Model, attached_of
from weighthost._protocol import messages
from weighthost._protocol.names import split_version
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.admin import Admin, find
from weighthost._rpc.connection import Connection, explain
from weighthost._rpc.contact import Contact
from weighthost._rpc.current import use_current
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease, Target
from weighthost._rpc.pieces import Piece
from weighthost._runner.program import Options
from weighthost._segments.cuda import Gpu
from weighthost._source import Source, open_source
from weighthost._transport.address import StrPath
from weighthost._weights import awake, release
from weighthost._weights.devices import choose_pieces, likely_device, wanted_gpu
from weighthost.errors import (
    ModelNotFoundError,
    OutOfMemoryError,
    SourceError,
    UsageError,
    WaitTimeoutError,
    WeightHostError,
)


def attach(
    name: str,
    *,
    follow: bool = False,
    timeout: float | None = None,
    socket: StrPath | None = None,
    label: str | None = None,
    model_name: str | None = None,
    run_single_threaded: bool = False,
    num_runners: int = 1,
    device_index: int = -1,
    private: Sequence[str] = (),
    rank: int | None = None,
    group: torch.distributed.ProcessGroup | None = None,
) -> Model:
    """Run the hosted model `name` in this process, on the shared weights.

    >>> with weighthost.attach("resnet", timeout=30) as model:
    ...     logits = model(images)

    `name@3` pins a version. With `follow`, the model updates to each new one between calls.
    `timeout` limits all waiting: for the daemon, for the model to be loaded or unparked, and for
    room. Without it, only a running load or unparking is waited for. `label` names this client in
    `weightctl list`. Tensors whose names match a shell pattern in `private` are this process's
    own, and writable. The other options are those of `torch._inductor.aoti_load_package`.

    `rank` picks a shard of a model that ranks have published. With `group`, this call and the
    model's `refresh` are collectives, which keep the group's ranks on one version.
    """
    options = Options(model_name, run_single_threaded, num_runners, device_index)
    arguments.check(follow=follow, rank=rank)
    contact = Contact(socket, label, timeout)
    private = arguments.patterns("private", private)
    pinned = split_version(name)[1] is not None
    if pinned and follow:
        raise UsageError(f"{name} is one version, so it cannot be followed; leave one of them out")
    if follow and group is not None:
        raise _cannot_follow(name)

    def locate(to: Connection, deadline: Deadline) -> Sequence[ModelInfo]:
        replicas = find(to, name, deadline)
        if follow and replicas[0].world_size > 1:
            raise _cannot_follow(name)
        return _of_rank(replicas, rank)

    def start(ranks: Group | None) -> Model:
        # A group's ranks are told of new versions too, but only move together.
        is_told = follow or (ranks is not None and not pinned)
        newest = None if pinned or rank else name
        with _attaching(name):
            mapped = _map(contact, options, private, locate, newest, follow=is_told)
            return Model(AttachedModel(mapped, pinned=pinned, follows=follow), ranks)

    return start(None) if group is None else _attach_together(group, start)


def _cannot_follow(name: str) -> UsageError:
    return UsageError(
        f"ranks that follow {name} would each update at another moment; attach with group= instead "
        "of follow=True, and call model.refresh() on all ranks between steps"
    )


def _of_rank(replicas: Sequence[ModelInfo], rank: int | None) -> list[ModelInfo]:
    name, version, size = replicas[0].name, replicas[0].version, replicas[0].world_size
    if rank is None and size > 1:
        raise UsageError(
            f"{name}@{version} is a set of shards for {size} ranks; attach one of them with rank="
        )
    if not (own := [each for each in replicas if each.rank == (rank or 0)]):
        has = f"ranks 0 to {size - 1}" if size > 1 else "no shards"
        raise UsageError(f"{name}@{version} has {has}, so there is no rank {rank}")
    return own


def _attach_together(processes: object, attach_alone: Callable[[Group], Model]) -> Model:
    dist = torch.distributed
    if not (dist.is_available() and isinstance(processes, dist.ProcessGroup)):
        raise UsageError(
            "group must be a process group that this process is in, such as "
            f"torch.distributed.group.WORLD, not {type(processes).__name__}"
        )
    group = Group.of(processes)
    with contextlib.ExitStack() as undo, Entry() as entry:
        model = group.each(lambda: undo.enter_context(attach_alone(group)))
        attached = attached_of(model)
        daemons = group.together(lambda: Admin(attached.lease.socket).status().instance)
        if len(set(daemons)) > 1:
            raise UsageError(
                "this group's ranks use different daemons, whose version numbers mean different "
                "things; make a group of the ranks on one machine"
            )
        # The ranks may have attached on either side of an update.
        versions = group.gather(model.version)
        if len(set(versions)) > 1:
            refresh_all(group, attached, max(versions), entry)
        undo.pop_all()
    return model


def load_package(
    path: StrPath,
    model_name: str | None = None,
    run_single_threaded: bool = False,
    num_runners: int = 1,
    device_index: int = -1,
    *,
    timeout: float | None = None,
    socket: StrPath | None = None,
    label: str | None = None,
    private: Sequence[str] = (),
) -> Model:
    """In place of `torch._inductor.aoti_load_package`: load the file unless it is hosted.

    >>> model = weighthost.load_package("resnet.pt2")

    A model loaded this way goes a while after its last client (`weighthostd --linger`).
    `timeout` is how long to wait for the daemon to appear; a load takes as long as it takes.
    """
    options = Options(model_name, run_single_threaded, num_runners, device_index)
    contact = Contact(socket, label, timeout)
    private = arguments.patterns("private", private)
    with open_source(path) as source, _attaching("the model"):
        origin = source.origin
        request = messages.Load(
            name=source.default_name[:64],
            source=origin,
            naming="transient",
            devices=(wanted_gpu(origin.path, device_index).uuid,) if _is_for_cuda(source) else (),
        )

        def load(to: Connection, _: Deadline) -> Sequence[ModelInfo]:
            waits_for = f"the daemon to load {origin.path}"
            loaded = to.request(request, messages.Loaded, fds=source.fds, waits_for=waits_for)
            replicas = loaded.models
            if not replicas[0].runners:
                raise SourceError(
                    f"{origin.path} is a checkpoint, not a .pt2; attach it as {replicas[0].name}"
                )
            return replicas

        mapped = _map(contact, options, private, load)
        return Model(AttachedModel(mapped, pinned=False, follows=False))


def _is_for_cuda(source: Source) -> bool:
    """A quick check, so that a CPU package never starts CUDA. The loader validates the file."""
    import zipfile

    try:
        with source.open_main() as file, zipfile.ZipFile(file) as archive:
            return any(
                re.search(rb'"(AOTI_DEVICE_KEY|type)":\s*"cuda"', archive.read(member))
                for member in archive.namelist()
                if member.endswith(("wrapper_metadata.json", "_weights_config.json"))
            )
    except Exception:
        return False


@contextlib.contextmanager
def _attaching(what: str) -> Iterator[None]:
    """Keep the process awake for the block, and explain an error of the system's."""
    with awake.stay_awake():
        release.catch_up()
        try:
            yield
        except OSError as error:
            if isinstance(error, WeightHostError):
                raise
            raise WeightHostError(f"cannot attach {what}: {explain(error)}") from error


def _map(
    contact: Contact,
    options: Options,
    private: Sequence[str],
    locate: Callable[[Connection, Deadline], Sequence[ModelInfo]],
    newest: str | None = None,
    follow: bool = False,
) -> MappedVersion:
    """Lease and map a replica that `locate` finds. `newest` is its name, if any version will do."""
    deadline = contact.deadline()
    ask = functools.partial(
        Lease, label=contact.label, follow=follow, deadline=deadline, on_replaced=note_news
    )

    def lease_of(connection: Connection, target: Target, pieces: Sequence[Piece] = ()) -> Lease:
        try:
            return deadline.retry(
                lambda: ask(connection, target, pieces=pieces), on=OutOfMemoryError, pause=0.25
            )
        except WaitTimeoutError as error:
            raise WaitTimeoutError(
                f"{error}: {target.name} is not back on its device; `weightctl list` shows "
                "whether it is parked, and what takes the room"
            ) from None

    def take_lease(connection: Connection) -> tuple[Lease, Gpu | None]:
        def use(found: Sequence[ModelInfo]) -> tuple[Lease, Gpu | None]:
            replicas, gpu = choose_pieces(found, options.device_index)
            target = Target(replicas[0].name, replicas[0].version, replicas[0].gpu_uuid)
            return lease_of(connection, target, [Piece.of(each) for each in replicas]), gpu

        # The device is usually known beforehand, which saves a request.
        if newest is not None and (guess := likely_device(options.device_index)):
            with contextlib.suppress(ModelNotFoundError):
                target = Target(newest, 0, guess[0].uuid if guess[0] else None)
                return lease_of(connection, target), guess[0]
        return use_current(lambda: locate(connection, deadline), use)

    def attempt() -> MappedVersion:
        with contextlib.ExitStack() as undo:
            lease, gpu = take_lease(undo.enter_context(Connection(contact.socket, deadline)))
            undo.enter_context(lease)
            # Tensors made in inference mode could not be reset at close.
            with torch.inference_mode(False):
                mapped = MappedVersion(lease, gpu, options, private)
            undo.pop_all()
            return mapped

    return deadline.retry(attempt)
