"""The words in a program's code, which show the entries of a checkpoint that it may ask for."""

import contextlib
import functools
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

from weighthost._eager.reachable import KNOWN_PACKAGES


def words_of_program() -> set[str]:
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
