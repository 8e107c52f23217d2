"""What a checkpoint holds beside a module's weights, such as classes, or a second set of weights.

An update brings only the hosted weights. So a module refuses a version that has been taken from
another set than its own, or whose file differs in anything else that the program may have used.
"""

from __future__ import annotations

import io
import pickle
import re
import secrets
import sys
import traceback
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from weighthost._common.patches import Wrapper
from weighthost._eager.binding import Faults
from weighthost._eager.tensors import is_dense
from weighthost._rpc.admin import Admin
from weighthost._rpc.lease import Lease
from weighthost._run import joining
from weighthost._run.joining import Origin

# Keys of what only tells how the training went, and differs in each checkpoint.
_PROGRESS = re.compile(r"optim|sched|rng|epoch|step|iter|loss|acc|metric|score|history|date", re.I)


class Rest:
    """The entries of `loaded` whose keys stand in the code that is reading the file."""

    def __init__(
        self, path: Path, loaded: Mapping[Any, object], load: Wrapper, options: Mapping[str, Any]
    ) -> None:
        self._path, self._load = path, load
        self._options = {k: options[k] for k in options.keys() & {"weights_only", "pickle_module"}}
        frames = traceback.walk_stack(sys._getframe())
        named = set(_strings_in(frame.f_code for frame, _ in frames))
        used = (key for key in named.intersection(loaded) if not _PROGRESS.search(key))
        self._entries = {key: _fingerprint(loaded[key]) for key in used}
        # The tensors that modules have taken, by the entry that they lie in.
        self._taken: dict[str, Origin] = {}

    def note_taken(
        self, taken: Sequence[Origin], origins: Sequence[Origin]
    ) -> Callable[[Lease], Faults]:
        """A module has these of the file's `origins`. The result says why it refuses a version."""
        self._taken.update((_entry_of(each), each) for each in taken)
        names, nests = {each.name for each in taken}, {each.nest for each in taken}
        # As with a model and its moving average.
        alike = [each for each in origins if each.name in names]
        is_ambiguous = len(alike) > len(names)
        own, alternatives = set(map(_entry_of, taken)), set(map(_entry_of, alike))

        def is_used(key: str) -> bool:
            if key in self._taken:  # All of a flat file is hosted, but only one part of any other.
                return key not in own and bool(self._taken[key].nest)
            return key not in alternatives

        def faults(new: Lease) -> Faults:
            used = sorted(filter(is_used, self._entries))
            if not (used or is_ambiguous):
                return {}
            version = Admin(new.socket).show(f"{new.model.name}@{new.model.version}")
            source = Path(version.source)
            if version.publisher_uid is not None or source.suffix != self._path.suffix:
                return {}  # Weights alone say nothing of the rest.
            keys = sorted(".".join(nest) for nest in nests)
            if is_ambiguous and not all(f"{k}.".startswith(f"{version.key}.") for k in keys):
                return {"it was loaded without the module's --key, which is": keys}
            if used and version.source_changed:
                return {f"{source} has changed since, so nothing says what it had as": used}
            return self._differences(source, used) if used else {}

        return faults

    def _differences(self, source: Path, keys: list[str]) -> Faults:
        try:
            theirs = self._read(source, any(self._entries[key].has_tensors for key in keys))
            found = {key: _fingerprint(theirs[key]) for key in keys if key in theirs}
        except Exception:
            return {f"this process cannot read {source}, in order to compare its": keys}
        changed = [key for key, each in found.items() if each != self._entries[key]]
        return {"an update brings only the weights, and its checkpoint has another": changed}

    def _read(self, source: Path, needs_tensors: bool) -> Any:
        with joining.one_load():
            if source.suffix == ".safetensors":
                return self._load(source)
            # Reading a mapped tensor would end the process if a trainer were writing the file.
            mmap = not needs_tensors and zipfile.is_zipfile(source)
            return self._load(source, map_location="cpu", mmap=mmap, **self._options)


def _entry_of(origin: Origin) -> str:
    return origin.nest[0] if origin.nest else origin.name


def _strings_in(constants: Iterable[object]) -> Iterator[str]:
    """Those of inner functions too, so a module's code gives all of its file's."""
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, CodeType):
            yield from _strings_in(each.co_consts)
        elif isinstance(each, tuple | frozenset):
            yield from _strings_in(each)


class _Fingerprint(NamedTuple):
    digest: int
    has_tensors: bool


class _Pickler(pickle.Pickler):
    has_tensors = False

    def persistent_id(self, value: Any) -> str | None:
        if not is_dense(value):
            return None
        self.has_tensors = True
        return str(joining.checksum(value))


def _fingerprint(value: object) -> _Fingerprint:
    """Equal for equal values. One that cannot be pickled again is equal to no other."""
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.fast = True  # Otherwise it matters which equal strings are one object.
    try:
        pickler.dump(value)
    except Exception:
        return _Fingerprint(secrets.randbits(64), pickler.has_tensors)
    return _Fingerprint(hash(pickled.getvalue()), pickler.has_tensors)
