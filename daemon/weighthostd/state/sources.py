"""Telling whether the files that clients have sent are still what they were."""

import contextlib
import hashlib
import itertools
import os
import stat
from collections.abc import Sequence

from weighthost._common import linux, render
from weighthost._protocol.messages import Load
from weighthost.errors import ProtocolError, SourceError
from weighthostd.core.history import CONFIGURATION
from weighthostd.core.pool import Pool
from weighthostd.core.replicas import ReloadSpec, Replica, Source, SourceFile


def identify(request: Load, files: Sequence[int], user: str = CONFIGURATION) -> Source:
    """The source as it is now. Any write to a file gives it another identity.

    For what a stream is, there is only the word of the `user` who sends it. So a stream is that
    user's own source, unless it comes from root or the configuration, whom everybody trusts.
    """
    path = render.plain(request.source.path)
    origins = filter(None, (request.source, request.weights))
    facts: list[object] = [request.dtype, *(origin.fingerprint for origin in origins)]
    # The identity is stored, so an option that is not given must add nothing.
    if request.key is not None:
        facts.append(("key", request.key))
    if request.is_streamed and user not in (CONFIGURATION, "root"):
        facts.append(("user", user))
    # The fingerprint of a streamed origin stands for its small files too.
    last = request.weights or request.source
    streamed = [bool(request.source.sizes)] * request.source.count
    streamed += [bool(last.sizes)] * (len(files) - len(streamed))
    stamps: list[tuple[int, ...]] = []
    for status, is_stream in zip(map(os.fstat, files), streamed, strict=True):
        if is_stream and stat.S_ISSOCK(status.st_mode):
            stamps.append(())
            continue
        if is_stream or not stat.S_ISREG(status.st_mode):
            raise SourceError(f"{path} is not a regular file; give a model's file or folder")
        # The change time cannot be set back, as `cp -p` and `rsync` do with the other.
        times = status.st_mtime_ns, status.st_ctime_ns
        stamps.append((status.st_dev, status.st_ino, status.st_size, *times))
    facts += itertools.chain(*stamps[: request.origin_descriptors])
    small = list(zip(request.small_files, stamps[request.origin_descriptors :], strict=True))
    of_small = _hash(small) if small or request.looked else b""
    return Source(_hash(facts), path, of_small, request.is_streamed)


def _hash(facts: object) -> bytes:
    return hashlib.blake2b(repr(facts).encode()).digest()


def _stamp(fd: int) -> SourceFile:
    now, path = os.fstat(fd), b""
    with contextlib.suppress(OSError):
        path = os.readlink(b"/proc/self/fd/%d" % fd)
    times = now.st_mtime_ns, now.st_ctime_ns
    return SourceFile(os.urandom(16), now.st_size, *times, path, now.st_dev, now.st_ino)


def reload_spec(request: Load, files: Sequence[int]) -> ReloadSpec:
    return ReloadSpec(request, tuple(map(_stamp, files)))


def reopen(file: SourceFile) -> int | None:
    """The file that a client once passed, if that very file is still at its path."""
    with contextlib.suppress(OSError):
        # With O_PATH first, so that a device or a pipe that has taken its place is never opened.
        handle = os.open(file.path, os.O_PATH | os.O_NOFOLLOW)
        try:
            now = os.fstat(handle)
            same = (now.st_dev, now.st_ino, now.st_size) == (file.device, file.inode, file.size)
            if same and stat.S_ISREG(now.st_mode):
                return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
        finally:
            os.close(handle)
    return None


def why_not_readable(replica: Replica, pool: Pool, *, by_times: bool = True) -> str | None:
    """Why the replica might not come back if it were dropped.

    New times are a reason only `by_times`. Whoever can compare the content instead leaves them out.
    """
    if replica.reload is None:
        if replica.source.published or replica.source.streamed or replica.loaded.keeps_code:
            return replica.why_no_reload
        return f"{replica.why_no_reload}; load the same source to give it them"
    for file in replica.source_files:
        try:
            now = os.fstat(pool[file.id].fd)
        except OSError as error:
            return f"{replica.source.path} cannot be read: {error.strerror}"
        # Deleting a file, or renaming another over it, moves its change time and harms nothing.
        touched = now.st_ctime_ns != file.changed_ns and now.st_nlink > 0
        has_new_times = touched or now.st_mtime_ns != file.modified_ns
        if now.st_size != file.size or (by_times and has_new_times):
            package = replica.package
            path = package.request.source.path if package and file in package.files else ""
            return f"{render.plain(path) or replica.source.path} has changed since it was read"
    return None


def has_left_its_source(replica: Replica, pool: Pool) -> bool:
    """Whether its files have been changed, moved or deleted, so that only this daemon has it."""
    if replica.source.streamed:
        return False
    return bool(why_not_readable(replica, pool)) or any(
        _stamp(pool[file.id].fd).path != file.path for file in replica.source_files
    )


def sealed_size(fd: int) -> int:
    """A memfd from a client can be relied on only if nobody can change it any more."""
    with contextlib.suppress(OSError):
        if linux.seals_of(fd) & linux.UNCHANGEABLE == linux.UNCHANGEABLE:
            return os.fstat(fd).st_size
    raise ProtocolError("a memfd must be sealed against writing, shrinking and growing")
