"""Compiled test packages, each made once and kept. As a program, this makes them side by side."""

import ast
import fcntl
import functools
import hashlib
import multiprocessing
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ZOO = Path(__file__).with_name("zoo.py")
CACHE = ZOO.parents[2] / ".cache/packages"

# Otherwise each process that uses Inductor first test-compiles every instruction set of the CPU's.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# Those of `make test`. A test that needs another is marked slow, and compiles that one itself.
_USUAL = ["resnet", "relu", "tanh", "retrained", "appended", "signature", "stateful", "folded"]
_USUAL += ["weightless"]
# On a GPU, compiling takes too long to do one package after the other.
_RARE = ["tuned", "reference", "llama", "pair", "frozen", "custom", "branching", "pickled", "blob"]
NAMES = {"cpu": _USUAL, "cuda": [*_RARE, *_USUAL, "mixed"]}


@functools.cache
def _key(name):
    """A hash of the package's recipe and of the zoo's code that it uses, and of no other recipe."""
    definitions = {}
    for node in ast.parse(ZOO.read_text()).body:
        if isinstance(node, ast.Assign):
            definitions[node.targets[0].id] = node.value
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = node
    table = definitions.pop("RECIPES")
    recipes = {key.value: value for key, value in zip(table.keys, table.values, strict=True)}
    own = ("relu", "tanh") if name == "pair" else recipes.keys() & {name}
    used = [definitions.pop("compile_package"), *(recipes[each] for each in own)]
    for node in used:  # The list grows by what its nodes name.
        names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
        used += [definitions.pop(each) for each in dict.fromkeys(names) if each in definitions]
    return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()[:8]


def _path(name, device):
    return CACHE / f"torch-{version('torch')}" / device / _key(name) / f"{name}.pt2"


def _compile_here(name, device, path):
    if name == "reference":
        from weighthost.demo.__main__ import main

        main(["compile", str(path), "--device", device], standalone_mode=False)
    else:
        import zoo

        zoo.compile_package(name, device, str(path))


def _compile_apart(name, device, path):
    code = f"import packages; packages._compile_here({name!r}, {device!r}, {str(path)!r})"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=ZOO.parent
    )
    assert done.returncode == 0, f"{name} did not compile:\n{done.stderr[-3000:]}"


def compiled(name, device, compile_=_compile_apart):
    (path := _path(name, device)).parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            compile_(name, device, partial := path.with_suffix(".partial.pt2"))
            partial.rename(path)
    return path


def _make(wanted):
    return compiled(*wanted, _compile_here)


if __name__ == "__main__":
    import torch

    devices = sys.argv[1:] or ["cpu", *["cuda"] * torch.cuda.is_available()]
    wanted = [(name, each) for each in devices for name in NAMES[each]]
    if missing := [pair for pair in wanted if not _path(*pair).exists()]:
        # Each process makes several, since starting the compiler takes as long as a small model.
        count = min(len(os.sched_getaffinity(0)), len(missing))
        with multiprocessing.get_context("spawn").Pool(count) as pool:
            for path in pool.imap_unordered(_make, missing):
                print(path.relative_to(CACHE), flush=True)
