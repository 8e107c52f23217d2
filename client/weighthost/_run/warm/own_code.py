"""Foreseeing what the program's own code will do before it imports a library.

A child cannot undo its parent's imports. So before the fork, the parent has to know that the
program will prepare them as it did last time, although its files or arguments may have changed.
"""

import ast

from . import reads, surroundings

_WRITING = ("setdefault", "pop", "update", "clear")
_PATCHING = ("patch_all", "monkey_patch", "load_dotenv")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Source:
    """What one file does to the environment, to sys.path and to other modules."""

    def __init__(self, text: str | bytes) -> None:
        # The variables that it sets to a constant, to anything else, and only in some runs.
        # The last has "*" for changes that cannot be named.
        self.constant: set[str] = set()
        self.computed: set[str] = set()
        self.conditional: set[str] = set()
        try:
            body = ast.parse(text).body
        except (SyntaxError, ValueError):
            body = []
            self.conditional.add("*")
        self.strings: set[str] = set()
        self.seeds = False
        # Equal in two editions of a file that prepare their imports alike.
        self.outline: list[str] = []
        imports = [
            i for i, each in enumerate(body) if isinstance(each, ast.Import | ast.ImportFrom)
        ]
        for index, statement in enumerate(body):
            if imports and index < imports[-1] and not isinstance(statement, _DEFINITIONS):
                self.outline.append(ast.dump(statement))
            is_certain = isinstance(statement, ast.Assign | ast.Expr)
            for node in ast.walk(statement):
                if self._note(node, is_certain):
                    self.outline.append(f"{is_certain} {ast.dump(node)}")

    def _note(self, node: ast.AST, is_certain: bool) -> bool:
        """Returns whether the node bears on an import."""
        match node:
            case ast.Constant(str(text)):
                self.strings.add(text)
            case ast.Import() | ast.ImportFrom():
                return True
            case ast.Assign([ast.Subscript(owner, key)], value) if _name(owner) == "environ":
                self._note_variable([key, value], is_certain)
                return True
            case ast.AugAssign(ast.Subscript(owner, key)) | ast.Delete([ast.Subscript(owner, key)]):
                if _name(owner) == "environ":
                    self._note_variable([key, owner], is_certain)
                    return True
            case ast.Call(ast.Attribute(owner, method), given) if _name(owner) == "environ":
                if method in _WRITING:
                    self._note_variable(given, is_certain)
                    return True
            case ast.Call(function) if _name(function) in _PATCHING or _is_of_path(function):
                if not is_certain:
                    self.conditional.add("*")
                return True
            case ast.Call(function) if "seed" in (_name(function) or "") and not self.seeds:
                self.seeds = True
                self.outline.append("seeds")
        return False

    def _note_variable(self, given: list[ast.expr], is_certain: bool) -> None:
        name = str(given[0].value) if given and isinstance(given[0], ast.Constant) else "*"
        is_constant = name != "*" and all(isinstance(each, ast.Constant) for each in given)
        (self.constant if is_constant else self.computed).add(name)
        if not (is_constant and is_certain):
            self.conditional.add(name)


def _name(node: ast.expr) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _is_of_path(function: ast.expr) -> bool:
    return isinstance(function, ast.Attribute) and ast.unparse(function.value) == "sys.path"


class OwnCode:
    """The program's files that had run, or begun to, by the time of some import."""

    def __init__(self, text: str) -> None:
        """`text` is that of `python -c`."""
        self._stamps: dict[str, reads.Stamp] = {}
        self._sources = {"": Source(text)}

    def add(self, files: list[str]) -> None:
        for file in files:
            if file not in self._sources:
                self._stamps[file] = reads.stamp(file)
                self._sources[file] = Source(surroundings.read(file))

    def has_changed(self, *, at_all: bool) -> bool:
        """Unless `at_all`, only an edit that bears on the imports counts."""
        for file, stamp in self._stamps.items():
            if reads.stamp(file) == stamp:
                continue
            if at_all or Source(surroundings.read(file)).outline != self._sources[file].outline:
                return True
        return False

    def sets_constant(self, variable: str) -> bool:
        sources = self._sources.values()
        is_computed = any(variable in each.computed for each in sources)
        return not is_computed and any(variable in each.constant for each in sources)

    def may_vary(self, read: reads.Variables) -> bool:
        """Whether the program's inputs may decide something that the imports depend on."""
        names = (name for each in self._sources.values() for name in each.conditional)
        return any(name == "*" or name in read for name in names)

    def seeds(self) -> bool:
        return any(each.seeds for each in self._sources.values())

    def mentions(self, variable: str) -> bool:
        return any(variable in each.strings for each in self._sources.values())
