"""What runs on each node for the length of one command: a client of that node's daemon."""

import contextlib
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from weighthost._protocol.reports import VersionInfo
from weighthost._publish.transfer.description import Description, size_of
from weighthost._publish.transfer.incoming import Incoming
from weighthost._publish.transfer.outgoing import Outgoing
from weighthost._rpc.admin import Admin
from weighthost._rpc.connection import OnProgress
from weighthost._segments import cuda
from weighthost._transport.address import candidates
from weighthost.errors import DaemonUnavailableError, ModelNotFoundError, WeightHostError
from weighthost.integrations.ray._reports import NodeVersion

LABEL = "weightctl fleet"


class Agent:
    """Knows nothing of Ray, which calls its methods from several threads."""

    _outgoing: Outgoing
    _incoming: Incoming

    def __init__(self, socket: str | None) -> None:
        self._socket, self._client = socket, Admin(socket)
        self._held, self._receiving = contextlib.ExitStack(), contextlib.ExitStack()

    def ping(self) -> None:
        """An answer shows that a long call's node is still there."""

    def greet(self) -> str | None:
        """The daemon's id, or None where no daemon has ever run."""
        try:
            return self._client.status().instance
        except DaemonUnavailableError:
            if any(os.path.exists(address.lock) for address in candidates(self._socket)):
                raise
            return None

    def history(self, name: str) -> list[VersionInfo]:
        try:
            return self._client.history(name)
        except ModelNotFoundError:
            return []

    def versions(self, name: str | None) -> tuple[NodeVersion, ...]:
        rows = [row for row in self._client.list() if name in (None, row.name)]
        if name is None:  # Builds on demand are each node's own business.
            rows = [row for row in rows if not row.transient]
        known = {(n, v.version): v for n in {row.name for row in rows} for v in self.history(n)}
        found = []
        for key in dict.fromkeys((row.name, row.version) for row in rows):
            same = [row for row in rows if (row.name, row.version) == key]
            about = known.get(key)
            found.append(
                NodeVersion(
                    name=key[0],
                    version=key[1],
                    state=same[0].state,
                    digest=about.digest if about else None,
                    files_digest=about.files_digest if about else None,
                    devices=tuple(dict.fromkeys(row.device for row in same)),
                    bytes=sum({row.shard: row.bytes for row in same}.values()),
                    clients=sum(len(row.clients) for row in same),
                )
            )
        return tuple(found)

    def sees(self, paths: Sequence[str]) -> list[object]:
        """Enough of each path to tell another machine's file of the same name from this one."""
        return [_outline(path) for path in paths]

    def has_gpu(self) -> bool:
        return not cuda.no_gpu()

    def load(
        self, source: str, options: Mapping[str, Any], progress: OnProgress | None = None
    ) -> tuple[str, int]:
        model = self._client.load(source, stage=True, progress=progress, **options)
        return model.name, model.version

    def hold(self, name: str, version: int) -> None:
        """Bring the version onto its devices and keep it there, so that a switch cannot fail."""
        self._held.close()
        outgoing = Outgoing(self._socket, f"{name}@{version}", LABEL, retired=True)
        self._outgoing = self._held.enter_context(outgoing)

    def describe(self) -> tuple[Description, list[list[list[int]]]]:
        """What is held, and the size of each chunk of each part of each shard."""
        sizes = [[[c.size for c in part] for part in s.chunks] for s in self._outgoing.shards]
        return self._outgoing.description, sizes

    def digests(self, shard: int, parts: Sequence[int]) -> dict[int, bytes]:
        return self._outgoing.shards[shard].digests(parts)

    def checksums(self, shard: int, parts: Sequence[int]) -> dict[int, bytes]:
        return self._outgoing.shards[shard].checksums(parts)()

    def read(self, shard: int, part: int, first: int, count: int) -> list[Any]:
        original = self._outgoing.shards[shard]
        chunks = original.chunks[part][first : first + count]
        # Ray stores such a buffer as it is, and a reader gets a view of its object store.
        return [pickle.PickleBuffer(original.read(chunk)) for chunk in chunks]

    def expect(self, description: Description, label: str, options: Mapping[str, Any]) -> None:
        self._receiving.close()
        incoming = Incoming(self._socket, description, label, **options)
        self._incoming = self._receiving.enter_context(incoming)

    def begin(self, shard: int) -> list[int]:
        return self._incoming.begin(shard)

    def reserve(self, digests: Mapping[int, bytes]) -> list[int]:
        return self._incoming.reserve(digests)

    def write(self, part: int, first: int, data: Sequence[Any]) -> int:
        chunks = self._incoming.chunks[part][first : first + len(data)]
        for chunk, each in zip(chunks, data, strict=True):
            self._incoming.replica.write(chunk, memoryview(each))
        return size_of(chunks)

    def finish(self, checksums: Mapping[int, bytes]) -> int:
        """With the last shard, the number that the version has here."""
        self._incoming.finish(checksums)
        if self._incoming.version:
            self._receiving.close()
        return self._incoming.version

    def switch(self, name: str, version: int, *, back: bool) -> None:
        switch = self._client.rollback if back else self._client.promote
        switch(f"{name}@{version}")
        self.let_go()

    def wait_for_followers(self, name: str, version: int, timeout: float) -> None:
        self._client.promote(f"{name}@{version}", wait=True, timeout=timeout)

    def let_go(self) -> None:
        self._held.close()

    def discard(self, name: str, versions: Sequence[int]) -> None:
        """Unload these staged versions, unless somebody is trying one."""
        for version in versions:
            with contextlib.suppress(WeightHostError):
                self._client.unload(f"{name}@{version}")

    def unload(self, names: Sequence[str], force: bool) -> None:
        for name in names:
            self._client.unload(name, force=force)


def _outline(path: str) -> object:
    """None if it is not there. Times are left out, since file systems round them differently."""
    try:
        if os.path.isdir(path):
            with os.scandir(path) as entries:
                return sorted(
                    (each.name, _outline(each.path)) for each in entries if each.is_file()
                )
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 4096))
            return size, file.read()
    except OSError:
        return None
