"""The highest version number of each name, in `PATH.versions`.

The records have these numbers too. This file lies outside their directory, so that a number is not
used again when a record, or that whole directory, is lost.
"""

import contextlib
import logging
import os
import re
from pathlib import Path

log = logging.getLogger(__name__)

# A name is printable, so it has no line break. A damaged line costs no other.
_LINE = re.compile(r"^([0-9]{1,18}) (.+)\n", re.MULTILINE)

# Outdated lines, beyond one for each name, at which the file is written anew.
_SLACK_LINES = 1024


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.numbers: dict[str, int] = {}
        with contextlib.suppress(OSError), open(path, "rb", opener=_own_file) as file:
            for number, name in _LINE.findall(file.read().decode(errors="replace")):
                self.numbers[name] = max(int(number), self.numbers.get(name, 0))
        self._lines: int | None = None

    def note(self, name: str, number: int) -> None:
        if number <= self.numbers.get(name, 0):
            return
        self.numbers[name] = number
        lines, self._lines = self._lines, None
        try:
            if lines and lines < 2 * len(self.numbers) + _SLACK_LINES and self._path.exists():
                _append(self._path, {name: number})
                self._lines = lines + 1
            else:
                new = self._path.with_suffix(".new")
                new.unlink(missing_ok=True)
                _append(new, self.numbers)
                new.replace(self._path)
                self._lines = len(self.numbers)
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
