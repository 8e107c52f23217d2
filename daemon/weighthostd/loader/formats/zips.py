"""A zip archive, as both .pt2 and torch.save files are: where each member's bytes lie."""

import contextlib
import functools
import json
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from weighthost._common import render
from weighthost._protocol import MAX_HEADER_BYTES, MAX_TENSORS
from weighthost._segments.spans import Span
from weighthost.errors import SourceError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError

# Weights shrink by a tenth and code by a few times. Far beyond that, it is a zip bomb.
UNPACKED_SLACK_BYTES = 1 << 30
MAX_UNPACKED_RATIO = 20


@contextlib.contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except (struct.error, *_DAMAGE) as error:
        raise SourceError(f"it is cut off or damaged ({error}); copy it again") from None
    except OSError as error:
        remedy = "" if error.errno is None else "; a compressed member needs room in TMPDIR"
        raise SourceError(f"it cannot be unpacked ({error}){remedy}") from None


class Archive:
    """Members go by their paths below the one top folder, whose name means nothing."""

    def __init__(self, file: Span) -> None:
        self._file = file
        self._spans: dict[str, Span] = {}
        with _damage_explained():
            self._zip = zipfile.ZipFile(file.open())
        members = [each for each in self._zip.infolist() if not each.filename.endswith("/")]
        self._check(members)
        tops = {member.filename.partition("/")[0] for member in members}
        has_top = len(tops) == 1 and tops != {"data"}
        start = len(tops.pop()) + 1 if has_top else 0
        self._members = {member.filename[start:]: member for member in members}

    def _check(self, members: list[zipfile.ZipInfo]) -> None:
        if len(members) > 2 * MAX_TENSORS:
            raise SourceError(f"it has {len(members)} members, over the limit of {2 * MAX_TENSORS}")
        for member in members:
            if member.filename.startswith("/") or ".." in member.filename.split("/"):
                raise SourceError(
                    f"its member {member.filename!r} points outside the archive; do not trust it"
                )
        limit = UNPACKED_SLACK_BYTES + MAX_UNPACKED_RATIO * self._file.size
        if (size := sum(member.file_size for member in members)) > limit:
            raise SourceError(
                f"it unpacks to {render.size(size)}, over the limit of {render.size(limit)} for a "
                "file of its size; if it is sound, store it without compression"
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def span(self, name: str) -> Span:
        if name not in self._members:
            raise SourceError(f"it lacks its member {name!r}; copy it again")
        if name not in self._spans:
            with _damage_explained():
                self._spans[name] = self._locate(self._members[name])
        return self._spans[name]

    def json(self, name: str) -> Any:
        if (span := self.span(name)).size > MAX_HEADER_BYTES:
            raise SourceError(f"{name!r} is over the limit of {render.size(MAX_HEADER_BYTES)}")
        with _damage_explained():
            return json.loads(span.read())

    def _locate(self, member: zipfile.ZipInfo) -> Span:
        if member.compress_type == zipfile.ZIP_DEFLATED:
            return self._unpack(member)
        if member.compress_type != zipfile.ZIP_STORED:
            raise SourceError("it is compressed in a way that torch cannot read; store it again")
        header = self._file.part(member.header_offset, _LOCAL_HEADER.size).read()
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise zipfile.BadZipFile("a member is not where the directory says")
        start = member.header_offset + len(header) + name_size + extra_size
        return self._file.part(start, member.file_size)

    @functools.cached_property
    def _unpacked(self) -> int:
        """One file for all compressed members, which lasts as long as the loader does."""
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())

    def _unpack(self, member: zipfile.ZipInfo) -> Span:
        with open(self._unpacked, "ab", closefd=False) as file, self._zip.open(member) as packed:
            start = file.tell()
            shutil.copyfileobj(packed, file, 1 << 20)
            return Span(self._unpacked, start, file.tell() - start)
