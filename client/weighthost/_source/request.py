"""From the options of a load to its request and open files."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Literal

from weighthost._common import arguments
from weighthost._protocol import messages
from weighthost._protocol.names import check_device, check_dtype, check_name, pack_metadata
from weighthost._source.source import open_source
from weighthost._transport.address import StrPath
from weighthost.errors import UsageError


def checked_options(
    name: str | None, device: str | Iterable[str], dtype: object, key: str | None, metadata: object
) -> tuple[tuple[str, ...], str | None, str]:
    """The devices, the dtype and the metadata, as a request has them."""
    arguments.check(key=key)
    if key == "":
        raise UsageError("key is empty; leave it out, or write '.' for all of a file's tensors")
    if name is not None:
        check_name(name)
    named = device if isinstance(device, Iterable) and not isinstance(device, str) else [device]
    devices = (check_device("cuda:0" if each == "cuda" else each) for each in map(str, named))
    converted = None if dtype is None else check_dtype(dtype)
    return (*dict.fromkeys(devices),), converted, pack_metadata(metadata)


@contextlib.contextmanager
def load_request(
    path: StrPath,
    name: str | None = None,
    device: str | Iterable[str] = (),
    handles: Literal["vmm", "ipc"] | None = None,
    weights: StrPath | None = None,
    dtype: object = None,
    pin: bool | None = None,
    *,
    key: str | None = None,
    variant: str | None = None,
    subfolder: str | None = None,
    stage: bool = False,
    metadata: object = None,
) -> Iterator[tuple[messages.Load, list[int]]]:
    """A request, and its file descriptors, which stay open for the block.

    `key`, `variant` and `subfolder` apply to `weights`, if given.
    """
    arguments.check(weights=weights, pin=pin, stage=stage, variant=variant, subfolder=subfolder)
    # Checked before a download, which may be long.
    devices, converted, packed = checked_options(name, device, dtype, key, metadata)
    if handles not in (None, "vmm", "ipc"):
        raise UsageError(f"handles must be 'vmm' or 'ipc', not {handles!r}")
    with contextlib.ExitStack() as owned:
        if weights:
            source = owned.enter_context(open_source(path))
            other = owned.enter_context(open_source(weights, variant, subfolder, "weights"))
        else:
            source = owned.enter_context(open_source(path, variant, subfolder, "model"))
            other = None
        request = messages.Load(
            name=source.default_name if name is None else name,
            source=source.origin,
            naming="default" if name is None else "explicit",
            devices=devices,
            handles=handles,
            weights=other.origin if other else None,
            dtype=converted,
            pin=pin,
            key=key,
            stage=stage,
            metadata=packed,
            small_files=(other or source).small_files,
            looked=True,
        )
        yield request, source.fds + (other.fds if other else [])
