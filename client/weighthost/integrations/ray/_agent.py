"""What runs on each node for the length of one command: a client of that node's daemon."""

import contextlib
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

from weighthost._protocol.reports import ModelDetails, ModelInfo, VersionInfo
from weighthost._publish.transfer.description import Chunk, Description, size_of
from weighthost._publish.transfer.incoming import Incoming
from weighthost._publish.transfer.outgoing import Outgoing
from weighthost._rpc.admin import Admin
from weighthost._segments import cuda
from weighthost._source.request import open_source
from weighthost._transport.address import candidates
from weighthost.errors import DaemonUnavailableError, ModelNotFoundError, WeightHostError
from weighthost.integrations.ray._choice import Content, content, facts, held
from weighthost.integrations.ray._reports import NodeVersion

LABEL = "weightctl fleet"

_READ_BYTES = 1 << 20


class Agent:
    """Knows nothing of Ray, which calls its methods from several threads.

    `find` says which content is wanted. The methods below it act on the version that has it.
    """

    def __init__(self, socket: str | None) -> None:
        self._socket, self._client = socket, Admin(socket)
        self._held = contextlib.ExitStack()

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
        self._held.close()  # Or the agent would count as a client.
        replicas: dict[tuple[str, int], list[ModelInfo]] = {}
        for row in self._client.list():
            # Builds on demand are each node's own business.
            if row.name == name or (name is None and not row.transient):
                replicas.setdefault((row.name, row.version), []).append(row)
        names = {listed for listed, _ in replicas}
        known = {(each, v.version): content(v) for each in names for v in self.history(each)}
        return tuple(
            NodeVersion(
                name=rows[0].name,
                version=rows[0].version,
                state=rows[0].state,
                devices=tuple(dict.fromkeys(row.device for row in rows)),
                bytes=sum({row.shard: row.bytes for row in rows}.values()),
                clients=sum(len(row.clients) for row in rows),
                **known.get(key, Content(None, None))._asdict(),
            )
            for key, rows in replicas.items()
        )

    def has(self, paths: Sequence[str]) -> bool:
        return all(map(os.path.exists, paths))

    def digest_of(self, path: str, variant: str | None, subfolder: str | None) -> str:
        """Of all the files that a load would take from there, or else why it would fail."""
        digest = blake3()
        try:
            with open_source(path, variant, subfolder, "weights") as source:
                sizes = [os.fstat(fd).st_size for fd in source.fds]
                digest.update(repr((source.origin.files, source.small_files, sizes)).encode())
                for fd, size in zip(source.fds, sizes, strict=True):
                    for offset in range(0, size, _READ_BYTES):
                        digest.update(os.pread(fd, _READ_BYTES, offset))
        except WeightHostError as error:
            return str(error)
        return digest.hexdigest()

    def has_gpu(self) -> bool:
        return not cuda.no_gpu()

    def load(self, source: str, **options: Any) -> ModelDetails | WeightHostError:
        """A bad source is no failure of this node, so its error is an answer."""
        try:
            return self._client.load(source, stage=True, **options)
        except WeightHostError as error:
            return error

    def unload(self, names: Sequence[str], force: bool) -> None:
        for name in names:
            self._client.unload(name, force=force)

    def discard(self, name: str, version: VersionInfo) -> None:
        """Unload the version if it is staged, unless somebody is trying it."""
        if version.state == "staged":
            with contextlib.suppress(WeightHostError):
                self._client.unload(f"{name}@{version.version}")

    def find(self, name: str, wanted: Content, states: Sequence[str]) -> VersionInfo | None:
        """The version, if it is current or ready for a switch. Otherwise it has to be received."""
        self._held.close()
        self._name, self._wanted = name, wanted
        version = held(self.history(name), wanted, states)
        if version is None:
            return None
        self._ready = version
        return version if version.state == "current" or self.hold() else None

    @property
    def _numbered(self) -> str:
        return f"{self._name}@{self._ready.version}"

    def hold(self) -> Description | None:
        """Bring the version onto its devices and keep it there, so that a switch cannot fail."""
        try:
            outgoing = Outgoing(self._socket, self._numbered, LABEL, retired=True)
        except (WeightHostError, OSError):
            return None
        self._shards = self._held.enter_context(outgoing).shards
        return outgoing.description

    def digests(self, shard: int, parts: Sequence[int]) -> dict[int, bytes]:
        return self._shards[shard].digests(parts)

    def checksums(self, shard: int, parts: Sequence[int]) -> dict[int, bytes]:
        return self._shards[shard].checksums(parts)()

    def read(self, shard: int, chunks: Sequence[Chunk]) -> dict[Chunk, Any]:
        # Ray stores such a buffer as it is, and a reader gets a view of its object store.
        return {chunk: pickle.PickleBuffer(self._shards[shard].read(chunk)) for chunk in chunks}

    def expect(self, description: Description, label: str, options: Mapping[str, Any]) -> None:
        self._incoming = Incoming(self._socket, description, label, **options)

    def begin(self, shard: int) -> list[int]:
        return self._incoming.begin(shard)

    def reserve(self, digests: Mapping[int, bytes]) -> list[int]:
        return self._incoming.reserve(digests)

    def write(self, chunks: Mapping[Chunk, Any]) -> int:
        for chunk, data in chunks.items():
            self._incoming.replica.write(chunk, memoryview(data))
        return size_of(chunks)

    def finish(self, checksums: Mapping[int, bytes]) -> None:
        self._incoming.finish(checksums)

    def accept(self) -> VersionInfo:
        """After the last shard: the version that has arrived."""
        self._incoming.close()
        made = next(v for v in self.history(self._name) if v.version == self._incoming.version)
        if content(made) != self._wanted:
            raise WeightHostError(f"its daemon gives the digest {made.digest} for what arrived")
        self._ready = made
        return made

    def tidy(self) -> None:
        """Discard what commands that failed have left staged, and staged copies of this version."""
        for each in self.history(self._name):
            is_spare = content(each) == self._wanted or facts(each).get("verb", "stage") != "stage"
            if is_spare and each.version != self._ready.version:
                self.discard(self._name, each)

    def switch(self) -> None:
        switch = self._client.promote if self._ready.state == "staged" else self._client.rollback
        switch(self._numbered)
        self._held.close()

    def wait_for_followers(self, timeout: float) -> None:
        self._client.promote(self._numbered, wait=True, timeout=timeout)
