"""What the daemon stores for the next daemon: a record for each name, and the ledger.

The records are in `PATH.state`, and the ledger is `PATH.versions`. Files are replaced by renaming.
They are not synced, since the memory that they describe does not outlast the machine either. Only
the records' copies beside saved weights are.
"""

import contextlib
import hashlib
import logging
import os
import re
import stat
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgpack

from weighthost._protocol.codec import Codec
from weighthost.errors import WeightHostError
from weighthostd.core.history import Version
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import ReloadSpec, Replica, Residency, Source, State

log = logging.getLogger(__name__)


# A new optional field needs no new format. Format 1 was a Record alone, with no checksum.
FORMAT = 2

# The fields of a Replica that are stored as they are, by their stored names.
_SAME = "id version source transient pinned before digests package used_at saved"
_AS_THEY_ARE = {name: name for name in _SAME.split()} | {"filled": "loaded", "recipe": "reload"}


@dataclass(frozen=True, kw_only=True)
class StoredReplica:
    id: bytes
    version: int
    source: Source
    filled: LoadResult
    recipe: ReloadSpec | None
    transient: bool
    pinned: bool
    before: int
    state: Literal["current", "staged", "draining", "retired", "unloaded"]
    dropped: bool
    lost: str | None
    digests: tuple[bytes, ...]
    package: ReloadSpec | None = None
    slept_on: bool = False
    used_at: float | None = None
    saved: tuple[bytes, ...] = ()

    @classmethod
    def of(cls, replica: Replica) -> "StoredReplica":
        return cls(
            **{its: getattr(replica, name) for its, name in _AS_THEY_ARE.items()},
            state=replica.state.value,
            dropped=replica.residency == Residency.DROPPED,
            lost=replica.reason if replica.residency == Residency.LOST else None,
            slept_on=replica.slept_on,
        )

    def replica(self, name: str) -> Replica:
        return Replica(
            **{theirs: getattr(self, its) for its, theirs in _AS_THEY_ARE.items()},
            name=name,
            state=State(self.state),
            residency=Residency.DROPPED if self.dropped else Residency.RECOVERING,
            reason=self.lost or "",
            expects_sleepers=self.slept_on,
        )


@dataclass(frozen=True)
class Configured:
    """The configuration's entry with this `key` made this version."""

    key: bytes
    version: int


@dataclass(frozen=True)
class _Versioned:
    format: int


@dataclass(frozen=True)
class Record(_Versioned):
    name: str
    last_version: int
    configured: Configured | None
    copies: tuple[StoredReplica, ...]
    history: tuple[Version, ...] = ()
    fell_back: str | None = None
    # Rises with each record that is made, and so tells the later of a name's two.
    serial: int = 0


@dataclass(frozen=True)
class _Checked(_Versioned):
    """What a file holds: a packed Record, and its CRC-32, begun with the format."""

    checksum: int
    record: bytes


_VERSIONED: Codec[_Versioned] = Codec(_Versioned)
_CHECKED: Codec[_Checked] = Codec(_Checked)
_RECORD: Codec[Record] = Codec(Record)
_REPLICA: Codec[StoredReplica] = Codec(StoredReplica)
_VERSION: Codec[Version] = Codec(Version)


class RecordPacker:
    """Packs one name's records. Of its many versions, only those that changed are packed again."""

    def __init__(self) -> None:
        # By the id of a replica or a version: its fields, whether it was slept on, and its bytes.
        self._packed: dict[int, tuple[dict[str, object], bool, bytes]] = {}

    def pack(self, rest: Record, replicas: Sequence[Replica], history: Sequence[Version]) -> bytes:
        """The record `rest`, with these as its `copies` and its `history`."""
        before, self._packed = self._packed, {}

        def entry(each: Replica | Version, slept_on: bool = False) -> bytes:
            known = before.get(id(each))
            if not known or known[0] != vars(each) or known[1] != slept_on:
                known = dict(vars(each)), slept_on, _packed(each)
            self._packed[id(each)] = known
            return known[2]

        lists = {
            "copies": [entry(each, each.slept_on) for each in replicas],
            "history": [entry(each) for each in history],
        }
        packer, fields = msgpack.Packer(), msgpack.unpackb(_RECORD.pack(rest))
        pieces = [packer.pack_map_header(len(fields))]
        for field, value in fields.items():
            pieces.append(packer.pack(field))
            if field in lists:
                pieces += packer.pack_array_header(len(lists[field])), *lists[field]
            else:
                pieces.append(packer.pack(value))
        return b"".join(pieces)


def _packed(each: Replica | Version) -> bytes:
    if isinstance(each, Replica):
        return _REPLICA.pack(StoredReplica.of(each))
    return _VERSION.pack(each)


def state_directory(path: str) -> Path:
    """Whoever can write here decides which code the daemon takes back, and gives to clients."""
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise WeightHostError(f"{path} is not a directory of this user's; remove it")
        os.chmod(path, 0o700)  # Kubernetes opens a volume's contents to the pod's fsGroup.
    except OSError as error:
        raise WeightHostError(f"cannot keep state in {path}: {error.strerror}") from None
    return Path(path)


def _unpack(data: bytes) -> tuple[int, Record | None]:
    """The file's format, and its record unless that format is a later one."""
    found = _VERSIONED.unpack(data).format
    if found == 1:
        return found, _RECORD.unpack(data)
    checked = _CHECKED.unpack(data)
    # A later format keeps this envelope, so that a damaged number is not taken for one.
    if checked.checksum != zlib.crc32(checked.record, found):
        raise WeightHostError("its checksum is wrong")
    return found, _RECORD.unpack(checked.record) if found <= FORMAT else None


class Records:
    def __init__(self, directory: Path, *, synced: bool = False) -> None:
        self.directory, self._synced = directory, synced
        # The name that each file is, or should be, about.
        self._names: dict[str, str] = {}

    def _path(self, name: str) -> Path:
        return self.directory / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.model"

    def read(self) -> Iterator[Record]:
        for path in self.directory.glob("*.new"):
            path.unlink()
        for path in sorted(self.directory.glob("*.model")):
            try:
                found, record = _unpack(path.read_bytes())
            except (WeightHostError, OSError) as error:
                log.error("%s is damaged (%s), so its model is forgotten", path, error)
                path.replace(path.with_suffix(".damaged"))
                continue
            if record is None:
                raise WeightHostError(
                    f"{path} has format {found}, from a later weighthostd, and this one reads "
                    f"format {FORMAT}; run that one, or remove {self.directory} to start empty"
                )
            self._names[path.name] = record.name
            yield record

    def write(self, name: str, packed: bytes) -> None:
        """After a failure there is no record, rather than a wrong one. A synced one stays."""
        path = self._path(name)
        self._names[path.name] = name
        new = path.with_suffix(".new")
        try:
            new.write_bytes(_CHECKED.pack(_Checked(FORMAT, zlib.crc32(packed, FORMAT), packed)))
            self._sync(new)
            new.replace(path)
            self._sync(self.directory)
        except OSError:
            for each in [new] if self._synced else [new, path]:
                with contextlib.suppress(OSError):
                    each.unlink()
            raise

    def _sync(self, path: Path) -> None:
        if self._synced:
            fd = os.open(path, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def remove(self, name: str) -> None:
        self._names.pop(self._path(name).name, None)
        self._path(name).unlink(missing_ok=True)

    def missing(self) -> list[str]:
        """The names whose files something else has removed, or that could not be written."""
        present: set[str] = set()
        with contextlib.suppress(OSError):
            present.update(os.listdir(self.directory))
        return [name for file, name in self._names.items() if file not in present]


class Ledger:
    """The highest version number of each name.

    The records have these numbers too. This file lies outside their directory, so that a number is
    not used again when a record, or that whole directory, is lost.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.numbers: dict[str, int] = {}
        # Lines that may still be appended, before the file is written without its outdated ones.
        self._room = 0
        with contextlib.suppress(OSError), open(path, "rb", opener=_own_file) as file:
            # A name is printable, so it has no line break. A damaged line costs no other.
            text = file.read().decode(errors="replace")
            for number, name in re.findall(r"^([0-9]{1,18}) (.+)\n", text, re.MULTILINE):
                self.numbers[name] = max(int(number), self.numbers.get(name, 0))

    def note(self, name: str, number: int) -> None:
        if number <= self.numbers.get(name, 0):
            return
        self.numbers[name] = number
        room, self._room = self._room, 0
        try:
            if room and self._path.exists():
                _append(self._path, {name: number})
                self._room = room - 1
            else:
                new = self._path.with_suffix(".new")
                new.unlink(missing_ok=True)
                _append(new, self.numbers)
                new.replace(self._path)
                self._room = len(self.numbers) + 100  # Replacing a file takes a millisecond.
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error)


def _append(path: Path, numbers: dict[str, int]) -> None:
    with open(path, "a", encoding="utf-8", opener=_own_file) as file:
        file.writelines(f"{number} {name}\n" for name, number in numbers.items())


def _own_file(path: str, flags: int) -> int:
    """Others may be able to write to the socket's directory."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if os.fstat(fd).st_uid != os.geteuid():
        os.close(fd)
        raise PermissionError("it is another user's")
    return fd
