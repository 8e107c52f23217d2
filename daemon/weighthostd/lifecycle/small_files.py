"""The small files, such as a tokenizer's, that weights alone keep from the version before."""

import asyncio
import codecs
import os
from collections.abc import Mapping, Sequence

from weighthost._common import linux
from weighthost._protocol.loading import CONFIGURATION
from weighthost._protocol.manifest import MANIFEST, File, Part
from weighthost._transport.channel import close_all, duplicate_all
from weighthostd.core.history import digest_of_files
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import ReloadSpec, Replica
from weighthostd.state.daemon_state import DaemonState
from weighthostd.state.sources import why_not_readable

NOT_KEPT = (
    "it lacks the small files that this model had, such as its tokenizer, since they could not be "
    "kept; load a folder that has them"
)


def are_in(loaded: LoadResult) -> bool:
    """Each file of the configuration is a part of its own, so no manifest has to be read."""
    return not loaded.runners and len(loaded.file_ids) > len(loaded.configuration)


async def hold(state: DaemonState, user: object, replica: Replica) -> list[File]:
    """Hold the part with the replica's small files for `user`. Returns them, or none if it is gone.

    A dropped replica has let that part go, so the part is made again from a source's files.
    """
    loaded = replica.loaded
    state.pool.hold(user, loaded.file_ids)
    manifest = await asyncio.to_thread(MANIFEST.unpack, loaded.manifest)
    files = [file for file in manifest.files if file.name not in CONFIGURATION]
    # Files that the replica has inherited are in an earlier version's source.
    for origin in dict.fromkeys([replica, *state.catalog.of(replica.name)]):
        if all(state.pool.get(loaded.parts[file.descriptor].id) for file in files):
            break
        if found := await _read(state, replica, origin, files):
            _restore(state, user, loaded.parts[files[0].descriptor], files, found)
    ids = [loaded.parts[file.descriptor].id for file in files]
    state.pool.hold(user, ids)
    return files if all(map(state.pool.get, ids)) else []


async def _read(
    state: DaemonState, replica: Replica, origin: Replica, files: Sequence[File]
) -> dict[str, bytes]:
    """The replica's `files` from the source of `origin`, if they are there and unchanged."""
    ids = _by_name(origin.reload) if origin.reload and origin in state.catalog else {}
    if replica not in state.catalog or not all(file.name in ids for file in files):
        return {}
    digest = state.catalog.version(replica).files_digest
    fds = duplicate_all(state.pool[ids[file.name]].fd for file in files)

    def read() -> dict[str, bytes]:
        found = {}
        try:
            for file, fd in zip(files, fds, strict=True):
                # The loader leaves out a byte-order mark.
                mark = os.fstat(fd).st_size - file.size
                if mark not in (0, len(codecs.BOM_UTF8)):
                    return {}
                found[file.name] = os.pread(fd, file.size, mark)
        except OSError:
            return {}
        finally:
            close_all(fds)
        whole = found | {file.name: file.contents for file in replica.loaded.configuration}
        return found if digest in (b"", digest_of_files(whole.items())) else {}

    # Shielded, since only the thread closes the file descriptors.
    found = await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, read))
    if digest:
        return found
    # A restart has come before the digest, so only the files' times can vouch for them.
    is_own = origin is replica and replica in state.catalog
    return found if is_own and not why_not_readable(replica, state.pool) else {}


def _by_name(spec: ReloadSpec) -> dict[str, bytes]:
    request = spec.request
    origins = filter(None, (request.source, request.weights))
    names = [*(name for each in origins for name in each.files or [""]), *request.small_files]
    return {name: file.id for name, file in zip(names, spec.files, strict=True)}


def _restore(
    state: DaemonState, user: object, part: Part, files: Sequence[File], found: Mapping[str, bytes]
) -> None:
    """The loader puts all small files into one part."""
    fd = linux.memfd_create("weighthost-file")
    with open(fd, "wb") as to:
        for file in files:
            to.seek(file.offset)
            to.write(found[file.name])
        to.truncate(part.size)
        linux.add_last_seals(fd, linux.UNCHANGEABLE)
        state.take(user, [part], None, [fd])
