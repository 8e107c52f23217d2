"""Whether a source with new times has really changed. Its version's content digest decides."""

import contextlib
import weakref
from collections.abc import Sequence

from weighthost._protocol.messages import Load
from weighthost._transport.channel import close_all, duplicate_all
from weighthost.errors import MismatchError, SourceError, UsageError
from weighthostd.core import jobs
from weighthostd.core.replicas import Replica, Source
from weighthostd.state import sources
from weighthostd.state.daemon_state import DaemonState
from weighthostd.workers.digests import Digests
from weighthostd.workers.loaders import Loaders


def can_compare(replica: Replica) -> bool:
    """Whether the digest of the replica's files can be taken without loading them."""
    loaded = replica.loaded
    return not (loaded.keeps_code or any(each.route == "private" for each in loaded.runners))


class SourceChecks:
    def __init__(self, state: DaemonState, loaders: Loaders, digests: Digests) -> None:
        self._state, self._catalog = state, state.catalog
        self._loaders, self._digests = loaders, digests
        # For a replica whose files were found to differ: the files as they were then.
        self._differing: weakref.WeakKeyDictionary[Replica, Source] = weakref.WeakKeyDictionary()

    async def adopt(self, replicas: Sequence[Replica], request: Load, files: Sequence[int]) -> bool:
        """Whether these files hold this version's content. If so, they become its source."""
        first, source = replicas[0], sources.identify(request, files)
        if not can_compare(first) or self._differing.get(first) == source:
            return False
        version, reload = self._catalog.version(first), sources.reload_spec(request, files)
        await self._digests.finish(first.name)
        same = False
        with contextlib.suppress(SourceError, MismatchError, UsageError):  # A load says why.
            digests = await self._loaders.digests(jobs.DigestSource(request), files, first.name)
            same = version.matches(digests, inherits_files=request.brings_no_files)
        if sources.identify(request, files) != source:
            raise SourceError(f"{source.path} changed while it was being read; try again")
        if not same:
            self._differing[first] = source
            return False
        for replica in replicas:
            if replica in self._catalog and not replica.lost:
                self._state.take_files(replica, reload.files, files)
                replica.source, replica.reload = source, reload
        self._catalog.changed(first.name)
        return True

    async def confirm(self, replica: Replica) -> bool:
        """Whether the replica's files seemed changed, and have turned out to be the same."""
        pool, reload = self._state.pool, replica.reload
        if not (reload and replica in self._catalog and sources.why_not_readable(replica, pool)):
            return False
        files = duplicate_all(pool[file.id].fd for file in reload.files)
        try:
            return await self.adopt([replica], reload.request, files)
        finally:
            close_all(files)
