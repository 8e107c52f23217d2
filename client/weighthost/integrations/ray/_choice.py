"""Which version a verb means, given each node's history of a name. No I/O.

Nodes number their versions apart, and some have missed updates. So a version is known by its
content, and what most nodes have counts as the fleet's.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from weighthost._protocol.names import check_name
from weighthost._protocol.reports import VersionInfo
from weighthost.errors import ModelNotFoundError, UsageError

# One node's versions of a name, the oldest first.
History = Sequence[VersionInfo]

# In the metadata of a version that a fleet has made: the verb, and how to read the source again.
KEY = "fleet"

# The states from which a version can be made current, the cheapest first.
FORWARD = ("current", "staged")
ANY = (*FORWARD, "draining", "retired")


class Content(NamedTuple):
    digest: str | None
    files_digest: str | None


def content(version: VersionInfo) -> Content:
    return Content(version.digest, version.files_digest)


def facts(version: VersionInfo) -> dict[str, Any]:
    found = version.metadata.get(KEY)
    return found if isinstance(found, dict) else {}


def split_digest(text: str) -> tuple[str, str | None]:
    """The parts of NAME or NAME@DIGEST."""
    name, at, digest = text.partition("@") if isinstance(text, str) else (text, "", "")
    check_name(name)
    if not at:
        return name, None
    # Eight digits are too many to be taken for a version's number.
    if not (match := re.fullmatch(r"(?:sha256:)?([0-9a-f]{8,64})", digest.lower())):
        raise UsageError(
            f"{digest!r:.80} is not the start of a digest. Each node numbers its own versions, so "
            f"write {name}@DIGEST, with 8 or more digits as `weightctl fleet list` prints them"
        )
    return name, f"sha256:{match[1]}"


def held(history: History, wanted: Content, states: Sequence[str]) -> VersionInfo | None:
    """The newest version with this content, in the first of the states that has one."""
    same = [each for each in history if each.digest and content(each) == wanted]
    return next((each for state in states for each in same[::-1] if each.state == state), None)


def current(history: History) -> VersionInfo | None:
    return next((each for each in history if each.state == "current"), None)


def _commonest(versions: Iterable[VersionInfo | None]) -> VersionInfo | None:
    """Of equally common ones, the latest."""
    known = [each for each in versions if each and each.digest]
    counts = Counter(map(content, known))
    return max(known, key=lambda each: (counts[content(each)], each.time or ""), default=None)


def leading(histories: Iterable[History]) -> VersionInfo | None:
    """The version that is current on the most nodes."""
    return _commonest(map(current, histories))


def _level(histories: Sequence[History]) -> list[History]:
    """The nodes that are on the leading version. What the others have staged may be stale."""
    if (leader := leading(histories)) is None:
        return list(histories)
    return [each for each in histories if held(each, content(leader), ["current"])]


def by_digest(name: str, start: str, histories: Sequence[History]) -> VersionInfo:
    found = [each for h in histories for each in h if (each.digest or "").startswith(start)]
    shown = f"{name}@{start.removeprefix('sha256:')}"
    if not found:
        raise ModelNotFoundError(f"no node knows {shown}; `weightctl fleet list` has the digests")
    if len({each.digest for each in found}) > 1:
        raise UsageError(f"{shown} stands for several versions; give more of its digits")
    return max(found, key=lambda each: (each.state != "gone", each.time or ""))


def to_promote(name: str, histories: Sequence[History], digest: str | None = None) -> VersionInfo:
    """The newest staged version or, so that a repeat only brings nodes level, the leading one."""
    if digest:
        return by_digest(name, digest, histories)
    newest = []
    for history in _level(histories):
        now = current(history)
        since = now.version if now else 0
        newest += [each for each in history if each.state == "staged" and each.version > since][-1:]
    chosen = max(newest, key=lambda each: each.time or "", default=None) or leading(histories)
    if chosen is None:
        raise _absent(name)
    return chosen


def to_roll_back(name: str, histories: Sequence[History], digest: str | None = None) -> VersionInfo:
    """What the leading version replaced. After a rollback, a repeat only brings nodes level."""
    if digest:
        return by_digest(name, digest, histories)
    if (leader := leading(histories)) is None:
        raise _absent(name)
    earlier = []
    for history in _level(histories):
        now = current(history)
        assert now is not None
        # A node that still held the version went back to it. The others received it anew.
        if facts(now).get("verb") == "rollback" or any(v.replaced == now.version for v in history):
            return leader
        earlier += [each for each in history if each.version == now.replaced]
    if (chosen := _commonest(earlier)) is None:
        raise ModelNotFoundError(
            f"no node knows a version of {name} before its current one, so there is no way back; "
            "load the weights that you want"
        )
    return chosen


def _absent(name: str) -> ModelNotFoundError:
    return ModelNotFoundError(
        f"no node has a current or staged version of {name}; `weightctl fleet list` shows what "
        "they have"
    )
