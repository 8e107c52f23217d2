"""The commit, the hardware and the versions that a result depends on."""

import contextlib
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import psutil
import pynvml
import torch

import weighthost
from weighthost._segments import cuda


def commit() -> str | None:
    """The checkout's, and whether the code differs from it. None without git's history."""

    def git(*arguments: str) -> str:
        root = Path(__file__).parents[1]
        command = ["git", "-C", str(root), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        head = git("rev-parse", "--short", "HEAD")
        changed = git("status", "--porcelain", "client", "daemon", "benchmarks/*.py")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{head}-dirty" if changed else head


def describe(device: str) -> dict[str, str]:
    facts = {}
    if device == "cuda":
        pynvml.nvmlInit()
        facts["GPU"] = f"{cuda.gpus()[0].name}, driver {pynvml.nvmlSystemGetDriverVersion()}"
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = named[1] if named else platform.machine()
    facts["Host"] = (
        f"{processor}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release().split('-')[0]}"
    )
    versions = [
        f"weighthost {weighthost.__version__}",
        f"Python {platform.python_version()}",
        f"torch {torch.__version__}",
    ]
    for name in ("safetensors", "fastsafetensors", "instanttensor"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return facts | {"Versions": ", ".join(versions)}
