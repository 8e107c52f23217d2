"""What a checkpoint holds beside a module's weights, such as classes, or a second set of weights.

An update brings only the hosted weights. So a module refuses a version that has been taken from
another set than its own, or whose file differs in anything else that the program may have used.
Nothing shows which entries of a dict a program reads, so all count that its code names.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import sysconfig
import traceback
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from weighthost._common.patches import Wrapper
from weighthost._eager.binding import Faults
from weighthost._eager.reachable import KNOWN_PACKAGES
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.admin import Admin
from weighthost._rpc.lease import Lease
from weighthost._run import joining
from weighthost._run.fingerprints import fingerprint, is_progress
from weighthost._run.joining import Origin


class Rest:
    """For a file that the program has just read, by `load` with these `options`."""

    def __init__(
        self, path: Path, loaded: Mapping[Any, object], load: Wrapper, options: Mapping[str, Any]
    ) -> None:
        self._path, self._load, self._keys = path, load, set(loaded)
        self._options = {k: options[k] for k in options.keys() & {"weights_only", "pickle_module"}}
        self._words = _words_of_program()
        self._entries = {key: fingerprint(loaded[key]) for key in self._named(loaded)}
        # The tensors that modules have taken, by the entry that they lie in.
        self._taken: dict[str, Origin] = {}

    def _named(self, keys: Iterable[Any]) -> list[str]:
        return sorted(key for key in self._words.intersection(keys) if not is_progress(key))

    def note_taken(
        self, taken: Sequence[Origin], origins: Sequence[Origin]
    ) -> Callable[[Lease], Faults]:
        """A module has these of the file's `origins`. The result says why it refuses a version."""
        self._taken.update((_entry_of(each), each) for each in taken)
        names, nests = {each.name for each in taken}, sorted({".".join(e.nest) for e in taken})
        # As with a model and its moving average.
        alike = [each for each in origins if each.name in names]
        is_ambiguous, is_flat = len(alike) > len(names), nests == [""]
        own, alternatives = set(map(_entry_of, taken)), set(map(_entry_of, alike))

        def is_used(key: str) -> bool:
            if key in self._taken:  # All of a flat file is hosted, but only one part of any other.
                return key not in own and bool(self._taken[key].nest)
            return key not in alternatives

        def faults(new: Lease) -> Faults:
            used = list(filter(is_used, self._entries))
            if is_flat and not (used or is_ambiguous):
                return {}
            version = Admin(new.socket).show(f"{new.model.name}@{new.model.version}")
            is_bare = not (version.key or is_flat or version.source == str(self._path))
            if is_bare or version.publisher_uid is not None:
                return {}  # Weights alone say nothing of the rest.
            hosted = f"{version.key or ''}."
            if is_ambiguous and not all(f"{nest}.".startswith(hosted) for nest in nests):
                return {"it was loaded without the module's --key, which is": nests}
            return self._differences(version, used)

        return faults

    def _differences(self, version: ModelInfo, used: list[str]) -> Faults:
        if version.source_changed:
            return {f"{version.source} has changed since, so nothing says what it had as": used}
        try:
            theirs = self._read(version.source, any(self._entries[k].has_tensors for k in used))
            found = {key: fingerprint(theirs[key]) for key in used if key in theirs}
            further = set(theirs) - self._keys if version.key else set()
        except Exception:
            return {f"this process cannot read {version.source}, in order to compare its": used}
        further.discard(str(version.key).partition(".")[0])
        changed = [key for key, each in found.items() if each != self._entries[key]]
        return {
            "an update brings only the weights, and its checkpoint has another": changed,
            "an update brings only the weights, and its checkpoint also has": self._named(further),
        }

    def _read(self, source: str, needs_tensors: bool) -> Any:
        with joining.one_load():
            if source.endswith(".safetensors"):
                return self._load(source)
            # Reading a mapped tensor would end the process if a trainer were writing the file.
            mmap = not needs_tensors and zipfile.is_zipfile(source)
            return self._load(source, map_location="cpu", mmap=mmap, **self._options)


def _entry_of(origin: Origin) -> str:
    return origin.nest[0] if origin.nest else origin.name


def _words_of_program() -> set[str]:
    """The strings of the running functions, and the words of each of the program's own files.

    Its own are those that are not installed, and those of a package that is reading the file.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    callers = [(_package_of(each.f_globals.get("__name__")), each.f_code) for each in frames]
    reader = next((package for package, _ in callers if package not in KNOWN_PACKAGES), None)
    words = set(_strings_in(code for package, code in callers if package != "weighthost"))
    for name, module in sys.modules.copy().items():
        # Some modules import others at any lookup.
        with contextlib.suppress(AttributeError, KeyError):
            file = str(object.__getattribute__(module, "__dict__")["__file__"])
            if _package_of(name) == reader or _is_own(name, file):
                words |= _words_in(file)
    return words


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_own(module: str, file: str) -> bool:
    is_installed = "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))
    return not (is_installed or _package_of(module) in KNOWN_PACKAGES)


@functools.cache
def _words_in(file: str) -> frozenset[str]:
    """A key may stand there as a string, an attribute or a parameter."""
    with contextlib.suppress(OSError):
        if file.endswith(".py"):
            return frozenset(re.findall(r"\w+", Path(file).read_text(errors="replace")))
    return frozenset()


def _strings_in(constants: Iterable[object]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, CodeType):
            yield from _strings_in(each.co_consts)
        elif isinstance(each, tuple | frozenset):
            yield from _strings_in(each)
