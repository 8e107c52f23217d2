"""The code of past releases, and running it beside today's. To add a release, extend `RELEASES`.

As a program, this unpacks every release, for a machine that will have no git history.
"""

import fcntl
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache/releases"


def _search_path(root):
    """On PYTHONPATH, these folders come before the installed packages."""
    return os.pathsep.join(str(root / folder) for folder in ("client", "daemon"))


def _unpack(commit):
    if (tree := CACHE / commit).exists():
        return tree
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{commit}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
            assert archive.returncode == 0, (
                f"cannot get the release {commit}: {archive.stderr.decode().strip()}; run "
                f"`git fetch --unshallow`, or copy the release's files to {tree}"
            )
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                (partial := Path(scratch, commit)).mkdir()
                subprocess.run(["tar", "-x", "-C", partial], input=archive.stdout, check=True)
                partial.rename(tree)
    return tree


@dataclass(frozen=True)
class Code:
    """The project as it was at a commit or, with no commit, as it is in this checkout."""

    commit: str | None = None

    def __str__(self):
        return self.commit or "today"

    @property
    def root(self):
        return _unpack(self.commit) if self.commit else ROOT

    @property
    def environment(self):
        return {"PYTHONPATH": _search_path(self.root)}

    def python(self, *arguments, **options):
        """Run Python on this code, and return what it prints."""
        done = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == 0, f"{self}: {done.stderr}"
        return done.stdout

    def weightctl(self, *arguments):
        return self.python("-m", "weighthost._cli", *arguments)


TODAY = Code()
RELEASES = [
    Code("da82679"),
    Code("8d3d832"),
]


def skip_unless_releases_start():
    if not hasattr(os, "memfd_create"):
        pytest.skip("the releases do not start on this Python, which has no memfds")


def install(code, daemon):
    """Do for one daemon what `pip install` does, and return the daemon.

    A running daemon keeps the code that it has imported. Its subprocesses, and its next start,
    get `code`.
    """
    link, new_link = daemon.directory / "installed", daemon.directory / "installing"
    if not link.is_symlink():
        daemon.command[:0] = ["env", f"PYTHONPATH={_search_path(link)}"]
    new_link.symlink_to(code.root)
    new_link.replace(link)
    return daemon


if __name__ == "__main__":
    for release in RELEASES:
        print(release.root)
