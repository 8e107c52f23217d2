"""From a path or an address to its open files, and from a load's options to its request."""

import contextlib
import functools
import importlib.util
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Literal

from weighthost._common import arguments, render
from weighthost._common.closing import Closing
from weighthost._protocol import messages
from weighthost._protocol.loading import Origin
from weighthost._protocol.names import check_device, check_dtype, check_name, pack_metadata
from weighthost._source import address, folders, hub
from weighthost._source.choice import Choice, Role
from weighthost._source.disk import Disk
from weighthost._source.files import Files
from weighthost._transport.address import StrPath
from weighthost.errors import UsageError


class Source(Closing):
    """A model's open files. `fds` are those of `origin.files`, and then those of `small_files`."""

    def __init__(self, files: Files, choice: Choice) -> None:
        self._files, self.small_files = files, choice.small_files
        origin = Origin(
            render.plain(choice.shown),
            tuple(map(render.plain, choice.names)) if choice.is_set else (),
            notes=tuple(map(render.plain, choice.notes)),
        )
        self.origin, self.fds = files.offer(origin, choice.paths, choice.small_paths)
        self._main = choice.paths[0]
        named = PurePosixPath(files.root, choice.path)
        self.default_name = folders.default_name(named, is_folder=not choice.is_file)

    def open_main(self) -> io.BufferedReader:
        return self._files.reader(self._main)

    def close(self) -> None:
        self.fds = []
        self._files.close()


def open_source(
    source: StrPath,
    variant: str | None = None,
    subfolder: str | None = None,
    role: Role = "package",
) -> Source:
    if subfolder and not folders.is_inside(subfolder):
        raise UsageError(f"the subfolder {subfolder!r:.200} is not inside the source")
    files = _files_at(source, variant, subfolder, role)
    try:
        return Source(files, Choice(files, variant, subfolder, role))
    except BaseException:
        files.close()
        raise


def _files_at(source: StrPath, variant: str | None, subfolder: str | None, role: Role) -> Files:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"expected the path of a file, got {type(source).__name__}")
    text = os.fsdecode(source)
    # A Path folds two slashes into one.
    if (folded := re.match(r"(s3|gs|az|https?|hf):/(?!/)", text)) and not os.path.lexists(text):
        raise UsageError(f"an address begins with {folded[1]}://, and is a str, not a Path")
    if "\0" in text:
        raise UsageError(f"{address.shown(text)!r:.200} is no path, since it has a null character")
    scheme = address.scheme_of(source)
    if scheme is None:
        return Disk(text)
    address.check_password(text)
    if text.startswith(hub.SCHEME):
        return hub.Hub(text, variant, subfolder)
    if not address.is_stored(text):
        known = "s3://, gs://, az://, https:// or hf://"
        raise UsageError(f"cannot load from {scheme}://; use {known}")
    for library in ("obstore", "botocore") if scheme == "s3" else ("obstore",):
        if not importlib.util.find_spec(library):
            remedy = "install weighthost's `storage` extra"
            raise folders.refusal(f"loading {address.shown(text)} needs {library}; {remedy}")
    from weighthost._source.storage import clients
    from weighthost._source.storage.azure import Container
    from weighthost._source.storage.stores import Bucket
    from weighthost._source.storage.web import Web

    choose = functools.partial(Choice, variant=variant, subfolder=subfolder, role=role)
    if scheme == "az" and (access := clients.endpoint_with_sas()):
        return Container(text, choose, *access)
    return Web(text, choose) if scheme in address.WEB else Bucket(text, choose)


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
