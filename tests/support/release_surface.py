"""The public names, flags and keys of one version of the project, found by introspection.

`of(code)` runs this file as a program on that version.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import json
import re
import sys
import tempfile
import tomllib
from pathlib import Path

import click

# The value of a fact that something must be given. Later code may drop such a fact, never add one.
REQUIRED = "<required>"

# The click command behind each script.
_COMMANDS = {"weightctl": "weighthost._cli.main:main", "weighthostd": "weighthostd.command:main"}

# A key that no table of the configuration has, and that is valid as a model's name.
_UNKNOWN = "zzz"
# The keys of `[budget]` are not a fixed set, so the daemon does not list them.
_BUDGET_KEYS = ["default", "parked", "cpu", "cuda:0"]
# Tried on every configuration key. Each key must accept at least one.
_VALUES = [True, False, 1, 1.5, [0], ["root"], ["cpu", "cuda:0"], "auto", "cpu", "text", "json"]
_VALUES += ["vmm", "ipc", "bfloat16", "float16", "float32", "float64", "1GiB", "20 GB", "80%"]
_VALUES += ["127.0.0.1:9464", "hf://org/name"]


@functools.cache
def of(code, keys_of=None):
    """Each part of the surface. The configuration keys tried are those of `keys_of`, if given."""
    keys = of(keys_of)["configuration keys"] if keys_of else None
    return json.loads(code.python(__file__, code.root, input=json.dumps(keys)))


def breaks(released, today):
    """How today's facts break the release's. Facts are a dict, whose keys are paths.

    A new fact breaks nothing, unless it makes something required in a parent that was released.
    """
    found = [
        f"{path}: {value!r} is now {today[path]!r}" if path in today else f"{path}: has gone"
        for path, value in released.items()
        if value != REQUIRED and (path not in today or today[path] != value)
    ]
    return found + [
        f"{path}: is new"
        for path, value in today.items()
        if value == REQUIRED and path not in released and path.rsplit("/", 2)[0] in released
    ]


def _signature(path, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        # A caller cannot use the name of a positional-only or variadic argument.
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}/{each.kind.name}", True
            continue
        name = f"{path}/{position if each.kind == each.POSITIONAL_ONLY else each.name}"
        yield name, each.kind.name
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name}/position", position
        if each.default is each.empty:
            yield f"{name}/required", REQUIRED
        else:
            yield f"{name}/default", repr(each.default)


def _class(path, cls, public):
    import weighthost

    yield path, "dataclass" if dataclasses.is_dataclass(cls) else "class"
    for base in cls.__mro__[1:]:
        if base.__module__ == "builtins" or base in public:
            yield f"{path}/is a {base.__name__}", True
    own = [base for base in cls.__mro__ if base.__module__.startswith("weighthost")]
    for name in {name for base in own for name in vars(base)}:
        member = inspect.getattr_static(cls, name)
        if name.startswith("_") and not (name.endswith("__") and inspect.isfunction(member)):
            continue
        if name == "__init__" and cls is weighthost.Model:  # Only the library makes a Model.
            continue
        if callable(member) or isinstance(member, classmethod):
            yield f"{path}/{name}", "method"
            yield from _signature(f"{path}/{name}", getattr(cls, name))
        else:
            yield f"{path}/{name}", "property" if isinstance(member, property) else repr(member)


def _library():
    import weighthost
    from weighthost import errors

    public = {f"weighthost.{name}": getattr(weighthost, name) for name in weighthost.__all__}
    for name, value in vars(errors).items():
        if isinstance(value, type) and issubclass(value, Exception) and not name.startswith("_"):
            public[f"weighthost.errors.{name}"] = value
    for module in ("distributed", "ray"):
        with contextlib.suppress(ImportError):  # The first release has neither.
            found = importlib.import_module(f"weighthost.integrations.{module}")
            public |= {f"{found.__name__}.{name}": getattr(found, name) for name in found.__all__}
    for path, value in public.items():
        if isinstance(value, type):
            yield from _class(path, value, public.values())
        elif callable(value):
            yield path, "function"
            yield from _signature(path, value)
        else:
            yield path, type(value).__name__


def _command(path, command):
    yield path, "command"
    context = click.Context(command, **command.context_settings)
    for position, each in enumerate(p for p in command.params if isinstance(p, click.Argument)):
        yield from _parameter(f"{path}/argument {position}", each)
    for each in command.get_params(context):
        if isinstance(each, click.Option):
            for flag in each.opts + each.secondary_opts:
                yield from _parameter(f"{path}/{flag}", each)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{path}/{name}", subcommand)


def _parameter(path, parameter):
    info = parameter.to_info_dict()
    yield path, info["type"]["param_type"]
    for key in ("nargs", "multiple", "is_flag", "default"):
        yield f"{path}/{key}", repr(info.get(key))
    for key in ("min", "max"):
        yield f"{path}/{key}", info["type"].get(key)
    for choice in info["type"].get("choices", ()):
        yield f"{path}/may be {choice}", True
    if parameter.required:
        yield f"{path}/required", REQUIRED


def _scripts(root):
    return tomllib.loads((root / "pyproject.toml").read_text())["project"]["scripts"]


def _entry_point(target):
    module, name = target.split(":")
    return getattr(importlib.import_module(module), name)


def _commands(root):
    for name, target in _scripts(root).items():
        yield f"{name}/entry point", callable(_entry_point(target))
        yield from _command(name, _entry_point(_COMMANDS[name]))


def _refusal(daemon, text, encoding="utf-8"):
    """What `weighthostd --check` has against this configuration, or an empty string."""
    with tempfile.NamedTemporaryFile() as file, contextlib.redirect_stdout(io.StringIO()):
        Path(file.name).write_bytes(text.encode(encoding))
        try:
            daemon.main(["--check", "--config", file.name], standalone_mode=False)
        except click.ClickException as error:
            return error.message
    return ""


def _line(key, value):
    return f"{'.'.join(map(json.dumps, key))} = {json.dumps(value)}\n"


def _keys(daemon, table=()):
    """The daemon lists a table's keys when it refuses an unknown one."""
    refusal = _refusal(daemon, _line([*table, _UNKNOWN], 1))
    if listed := re.search(r"there is no such key; use (.*)", refusal):
        names = listed[1].split(", ")
    elif f"{_UNKNOWN}: expected a table" in refusal:
        names = [_UNKNOWN]
    elif table == ("budget",):
        names = _BUDGET_KEYS
    else:
        return [table]
    return [key for name in names for key in _keys(daemon, (*table, name))]


def _configuration(daemon, keys):
    for key in keys:
        needs_source = key[0] == "models" and key[-1] != "source"
        source = _line([*key[:-1], "source"], "model.pt2") * needs_source
        for value in _VALUES:
            if not _refusal(daemon, source + _line(key, value)):
                yield f"{'.'.join(key)} = {json.dumps(value)}", True
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        if not _refusal(daemon, "\ufefflinger = 1\r\n", encoding):
            yield f"{encoding} with a byte-order mark", True


def _surface(root, keys):
    for package in map(importlib.import_module, ("weighthost", "weighthostd")):
        assert Path(package.__file__).is_relative_to(root), f"{package} is not from {root}"
    daemon = _entry_point(_scripts(root)["weighthostd"])
    keys = keys or _keys(daemon)
    return {
        "library": dict(_library()),
        "commands": dict(_commands(root)),
        "configuration keys": keys,
        "configuration": dict(_configuration(daemon, keys)),
    }


if __name__ == "__main__":
    print(json.dumps(_surface(Path(sys.argv[1]), json.load(sys.stdin))))
