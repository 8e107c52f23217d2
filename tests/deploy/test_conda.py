"""conda's Python is compiled for an old C library, so its standard library lacks newer names."""

import ast
import subprocess
import sys

from chart import cannot_run
from manual import ROOT

PYTHON = ROOT / ".cache/tools/bin/python3.11"
LIST_MISSING = """
import pkgutil, sys
for name in sys.argv[1:]:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        print(name)
"""


def standard_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            module, names = node.module, [each.name for each in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            module, names = node.value.id, [node.attr]
        else:
            continue
        if module.partition(".")[0] in sys.stdlib_module_names:
            yield from (f"{module}.{name}" for name in names)


def test_conda_s_python_has_all_that_the_source_takes_from_the_standard_library():
    if not PYTHON.exists():
        cannot_run("conda's Python is missing; run `make tools`")
    paths = [*ROOT.glob("client/**/*.py"), *ROOT.glob("daemon/**/*.py")]
    names = {name for path in paths for name in standard_names(path)}
    assert {"os.fork", "collections.abc.Callable"} <= names
    command = [PYTHON, "-I", "-c", LIST_MISSING, *sorted(names)]
    assert subprocess.check_output(command, text=True).split() == []
