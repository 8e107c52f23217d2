"""Reading the program's source, to know before it runs which imports a parent may do for it.

A child cannot undo its parent's imports. So the parent does the program's *opening*: the imports
that come before any statement which could affect an import, or behave otherwise from run to run.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import NamedTuple

from . import imports, reads, servers, surroundings

# Calls that only compute a value.
_PURE = re.compile(
    r"int|float|str|bool|Path|TypeVar|(os\.)?(getenv|environ\.get)|os\.path\.\w+"
    r"|(logging\.)?getLogger|(\w+\.)?cpu_count"
)
_PLAIN = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass)
# Names by which a program changes other modules, or runs code that cannot be read beforehand.
_MEDDLING = re.compile(
    r"(.*\.)?(patch|patch_all|monkey_patch|\w*dotenv\w*|putenv|unsetenv|environb|import_module"
    r"|__import__|exec_module|run_path|reload)|exec|eval|sys\.(path|modules|meta_path)\.(?!get$)\w+"
)


class Step(NamedTuple):
    """A statement of the opening: an import of a library, or a use of a `variable`."""

    text: str
    variable: str = ""
    module: str = ""
    file: str = "<string>"
    line: int = 1


class _EndError(Exception):
    """The opening ends here."""


class Program:
    """What is known of a program from its files, with its first folder on sys.path."""

    def __init__(self, app: str, settings: str) -> None:
        """A server is to import the module `app`, after it has read the file of `settings`."""
        self.steps: list[Step] = []
        self.end = "the program's imports"
        self.stamps: dict[str, reads.Stamp] = {}
        # The variables that the program may set after its opening, each with a place that does.
        # "*" is for any other change that could bear on an import.
        self.later: dict[str, str] = {}
        self.sought: set[str] = set()  # The packages that the opening looks for.
        self._trees: dict[str, tuple[ast.Module, ModuleSpec]] = {}
        self._entered: set[str] = set()
        self._done: set[ast.AST] = set()
        try:
            self._open(app, settings)
        except _EndError as end:
            self.end = str(end)
        seen: set[str] = set()
        while unseen := self._trees.keys() - seen:
            seen |= unseen
            for file in unseen:
                self._look_through(*self._trees[file])

    def _open(self, app: str, settings: str) -> None:
        others = [each for each in sys.path if not each.endswith("/weighthost/_run/site")]
        for name in ("sitecustomize", "usercustomize"):
            found = PathFinder.find_spec(name, others)
            if found and imports.kind_of_spec(found) != imports.STANDARD:
                raise _EndError(found.origin)
        if settings:
            tree = self._parse(ModuleSpec("", None, origin=settings))
            if not servers.has_plain_settings(ast.unparse(tree)):
                raise _EndError(settings)
            self._enter(ModuleSpec("", None, origin=settings))
        if servers.name():
            if not app:
                raise _EndError(f"{servers.name()}'s options, which may bear on imports")
            for module in (servers.COMMANDS[servers.name()], app):
                self._import(module, f"import {module}", ModuleSpec("", None), 1)
        elif sys.argv[0] == "-m":
            name = surroundings.program()[-1].removeprefix("-m")
            specs = list(_specs(f"{name}.__main__"))
            if not specs or imports.kind_of_spec(specs[0]) != imports.OWN:
                self.later["*"] = name
            for spec in specs[:-1]:
                self._import(spec.name, f"import {spec.name}", spec, 1)
            for spec in specs[-1:]:
                self._enter(spec, "__main__")
        else:
            file = "<string>" if sys.argv[0] == "-c" else os.path.abspath(sys.argv[0])
            if os.path.dirname(file).endswith("/bin"):
                self.later["*"] = file  # A library's command may do whatever its arguments say.
            self._enter(ModuleSpec("__main__", None, origin=file))

    def _parse(self, spec: ModuleSpec) -> ast.Module:
        file = spec.origin or os.devnull  # A namespace package has no code.
        if file not in self._trees:
            self.stamps[file] = reads.stamp(file)
            text = surroundings.program()[-1] if file == "<string>" else surroundings.read(file)
            try:
                self._trees[file] = ast.parse(text), spec
            except (SyntaxError, ValueError):
                self._trees[file] = ast.parse("exec()"), spec  # It might do anything.
        return self._trees[file][0]

    def _enter(self, spec: ModuleSpec, name: str = "") -> None:
        """Follow one of the program's own modules as Python would run it."""
        self._entered.add(name or spec.name)
        place = ModuleSpec(name or spec.name, None, origin=spec.origin)
        for statement in self._parse(spec).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for module, text in _imported(statement, spec):
                    self._import(module, text, place, statement.lineno)
            elif variable := _constant_variable(statement):
                self._done.update(ast.walk(statement))
                self.steps.append(Step(ast.unparse(statement), variable))
            elif _is_inert(statement):
                read = re.findall(r"(?:getenv|environ|environ.get).'(\w+)", ast.unparse(statement))
                self.steps += [Step("pass", name) for name in read if type(statement) in _PLAIN]
            else:
                raise _EndError(f"line {statement.lineno} of {spec.origin}")

    def _import(self, module: str, text: str, place: ModuleSpec, line: int) -> None:
        self.sought.add(module.partition(".")[0])
        specs = list(_specs(module))
        # These two patch the standard library, of which a parent has imported much.
        if not specs or specs[0].name in ("gevent", "eventlet"):
            raise _EndError(f"`{text}`")
        kind = imports.kind_of_spec(specs[0])
        if kind == imports.INSTALLED:
            self.steps.append(Step(text, "", place.name, place.origin or "<string>", line))
        elif kind == imports.OWN:
            for spec in specs:
                if spec.name not in self._entered:
                    self._enter(spec)

    def _look_through(self, tree: ast.Module, spec: ModuleSpec) -> None:
        """Note all that this file might do, and find the program's files that it might import."""
        nodes = [node for node in ast.walk(tree) if node not in self._done]
        names = set()
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names |= {each.asname or each.name.partition(".")[0] for each in node.names}
                for module, _ in _imported(node, spec):
                    for found in _specs(module):
                        if imports.kind_of_spec(found) == imports.OWN:
                            self._parse(found)
        for node in nodes:
            if change := _change(node, names):
                self.later[change] = f"line {getattr(node, 'lineno', 1)} of {spec.origin}"


def _specs(module: str) -> Iterator[ModuleSpec]:
    """Those of the packages above the module and its own, as far as they exist. Runs no code."""
    name, *parts = module.split(".")
    spec = imports.find_spec(name, None) if name else None
    while spec:
        yield spec
        if not (parts and spec.submodule_search_locations):
            return
        # By its last name, since Python looks a namespace package's parent up in sys.modules.
        name = f"{spec.name}.{parts[0]}"
        spec = PathFinder.find_spec(parts.pop(0), list(spec.submodule_search_locations))
        if spec:
            spec.name = name


def _imported(node: ast.Import | ast.ImportFrom, spec: ModuleSpec) -> list[tuple[str, str]]:
    """For each name in the statement: the module that it may be, and a statement for it alone."""
    if isinstance(node, ast.Import):
        return [(each.name, f"import {each.name}") for each in node.names]
    above = (spec.parent or "").rsplit(".", node.level - 1)[0] if node.level else ""
    module = ".".join(filter(None, (above, node.module)))
    return [(f"{module}.{each.name}", f"from {module} import {each.name}") for each in node.names]


def _constant_variable(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str())):
            return name if ast.unparse(owner) == "os.environ" else ""
        case ast.Expr(ast.Call(function, [ast.Constant(str(name)), ast.Constant(str())])):
            return name if ast.unparse(function) == "os.environ.setdefault" else ""
    return ""


def _is_inert(statement: ast.AST) -> bool:
    """Whether it does no more than give names to values."""
    match statement:
        case ast.FunctionDef(decorator_list=[]) | ast.AsyncFunctionDef(decorator_list=[]):
            return _is_inert(ast.Expr(statement.args))  # type: ignore[arg-type]
        case ast.ClassDef(bases=[], keywords=[], decorator_list=[]):
            return all(map(_is_inert, statement.body))
        case ast.If(ast.Name("TYPE_CHECKING"), orelse=[]):
            return True
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and not _PURE.fullmatch(ast.unparse(node.func)):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(node, ast.Attribute) and node.attr == "modules":
            return False
    return isinstance(statement, _PLAIN)


def _change(node: ast.AST, imported: set[str]) -> str:
    """The variable that this node sets, or "*" if it may change something else for an import."""
    match node:
        case ast.Subscript(owner, key, ast.Store() | ast.Del()) if _is_environ(owner):
            return str(key.value) if isinstance(key, ast.Constant) else "*"
        case ast.Call(ast.Attribute(owner, method), given) if _is_environ(owner):
            if method not in ("get", "copy", "items", "keys", "values"):
                return str(given[0].value) if given and type(given[0]) is ast.Constant else "*"
        case ast.Call(ast.Name("setattr"), [owner, *_]) if _root(owner) in imported:
            return "*"
        case ast.Call(function) if _MEDDLING.fullmatch(ast.unparse(function)):
            return "*"
        case ast.Assign([ast.Attribute()], ast.Constant()):
            pass  # A setting, such as torch.backends.cudnn.benchmark.
        case ast.Assign([ast.Subscript(owner)]) if _is_environ(owner):
            pass
        case ast.Assign([target, *_]) | ast.AugAssign(target) if _root(target) in imported:
            return "*"
        case ast.Assign(value=value) if _is_environ(value):
            return "*"
    return ""


def _is_environ(node: ast.expr) -> bool:
    return "environ" in (getattr(node, "attr", None), getattr(node, "id", None))


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")
