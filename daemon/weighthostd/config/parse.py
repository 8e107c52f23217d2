"""Reading the configuration file. A mistake names its key."""

import contextlib
import dataclasses
import difflib
import functools
import grp
import json
import os
import pwd
import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from weighthost._common import render
from weighthost._protocol.names import check_device, check_dtype, check_name
from weighthost._transport.address import candidates
from weighthost.errors import UsageError
from weighthostd.common import open_files
from weighthostd.config.access import Access, Rights, Rule
from weighthostd.config.settings import Limits, Settings, parse_size
from weighthostd.core.jobs import Preload
from weighthostd.core.pool import PARKED

# Returns the setting that a value stands for, or raises UsageError.
Check = Callable[[Any], Any]

# No segment is smaller than a page, so a lower budget is a number whose unit was left out.
_LEAST_LIKELY_BYTES = 4096

_SCHEMES = ("s3", "gs", "az", "https", "http", "hf")


@dataclass(frozen=True)
class Flags:
    """These override the file, but groups are added to its own."""

    config: str | None = None
    socket: str | None = None
    state: str | None = None
    device: str | None = None
    budget: str | None = None
    linger: float | None = None
    metrics: str | None = None
    log_format: str | None = None
    attach_group: tuple[str, ...] = ()
    load_group: tuple[str, ...] = ()


def _checked(value: Any, schema: Any, place: str, name: str = "") -> Any:
    """A schema is a Check, a dict of keys' schemas, or a Check and a schema for any key.

    `name` is the value's key if the user has chosen it, since TOML splits that at a dot.
    """
    with _naming(place):
        if callable(schema):
            return schema(value)
        _need(type(value) is dict, "a table", value)
    checked = {}
    for key, each in value.items():
        shown = key if re.fullmatch(r"[\w-]+", key, re.ASCII) else f'"{key}"'
        its_place = f"{place}.{shown}".lstrip(".")
        with _naming(its_place):
            if isinstance(schema, tuple):
                key, its_schema = schema[0](key), schema[1]
            elif key in schema:
                its_schema = schema[key]
            else:
                close = difflib.get_close_matches(key.lower(), schema, 1)
                hint = f"did you mean {close[0]}?" if close else f"use {', '.join(schema)}"
                if name and type(each) is dict:
                    table = place.partition(".")[0]
                    hint = f'a name with a dot needs quotes, as in [{table}."{name}.{key}"]'
                raise UsageError(f"there is no such key; {hint}")
        checked[key] = _checked(each, its_schema, its_place, key if type(schema) is tuple else "")
    return checked


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(render.plain(f"{place}: {error}")) from None


def _need(is_right: bool, what: str, value: Any) -> Any:
    if not is_right:
        # Only up to where a URL's password or query may begin.
        shown = re.sub(r"(?<=://)(?:[^/]*@.*|([^?]*)\?.*)", r"\1...", repr(value))
        raise UsageError(f"expected {what}, got {shown:.60}")
    return value


def _string(value: Any) -> str:
    return str(_need(type(value) is str and value != "", "a string", value))


def _list(check: Check) -> Check:
    return lambda value: tuple(map(check, _need(type(value) is list, "a list, in [ ]", value)))


def _choice(*choices: str) -> Check:
    return lambda value: _need(value in choices, " or ".join(choices), value)


def _count(value: Any) -> int:
    return int(_need(type(value) is int and value > 0, "a whole number above 0", value))


def _seconds(value: Any) -> float:
    return float(_need(type(value) in (int, float) and value >= 0, "a number of seconds", value))


def _endpoint(value: Any) -> tuple[str, int]:
    match = re.fullmatch(r"\[?([\w.:%-]*?)\]?:([0-9]{1,5})", str(value))
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise UsageError(f"expected HOST:PORT, such as 127.0.0.1:9464, got {value!r:.60}")
    return match[1], int(match[2])


def _identity(what: str, look_up: Callable[[str], int], value: Any) -> tuple[str, int]:
    if str(value).isdecimal():
        return what, int(value)
    _need(type(value) is str, f"a {what}'s name or number", value)
    try:
        return what, look_up(value)
    except (KeyError, ValueError):
        raise UsageError(f"there is no {what} called {value}; create it first") from None


_user = functools.partial(_identity, "user", lambda name: pwd.getpwnam(name).pw_uid)
_group = functools.partial(_identity, "group", lambda name: grp.getgrnam(name).gr_gid)


def _take_rights(table: dict[str, Any], right: str, default: Rights) -> Rights:
    users, groups = table.pop(f"{right}_users", None), table.pop(f"{right}_groups", None)
    if users is None and groups is None:
        return default
    return frozenset(users or ()).union(groups or ())


def _path(file: str, value: Any) -> str:
    if scheme := re.match(r"([\w+.-]+)://", _string(value)):
        if scheme[1].lower() not in _SCHEMES:
            raise UsageError(f"expected a path, or one of {'://, '.join(_SCHEMES)}://")
        return str(value)
    return os.path.join(os.path.dirname(os.path.abspath(file)), os.path.expanduser(value))


def _schema(file: str) -> dict[str, Any]:
    """The keys that docs/operating.md lists."""
    path = functools.partial(_path, file)
    rights = {
        "attach_users": _list(_user),
        "attach_groups": _list(_group),
        "load_users": _list(_user),
        "load_groups": _list(_group),
    }
    preload = {
        "source": path,
        "weights": path,
        "dtype": check_dtype,
        "devices": _list(lambda each: check_device(_string(each))),
        "handles": _choice("vmm", "ipc"),
        "pin": lambda value: _need(type(value) is bool, "true or false", value),
        **dict.fromkeys(("key", "variant", "subfolder"), _string),
    }
    return {
        "socket": path,
        "state": path,
        "state_limit": parse_size,
        "device": lambda value: value if value == "auto" else check_device(_string(value)),
        "build_share": parse_size,
        "linger": _seconds,
        "loader_idle": _seconds,
        "metrics": _endpoint,
        "log_format": _choice("text", "json"),
        "limits": dict.fromkeys(vars(Limits()), _count),
        "budget": (
            lambda key: key if key in ("default", PARKED) else check_device(key),
            parse_size,
        ),
        "access": rights,
        "models": (check_name, rights | preload),
    }


def _parse(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read()
        return tomllib.loads(data.decode(json.detect_encoding(data)))  # PowerShell saves UTF-16.
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check --config") from None
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise UsageError(render.plain(f"{path} is not valid TOML in UTF-8: {error}")) from None


def file_of(flags: Flags) -> str | None:
    """Without the flag, the file in systemd's ConfigurationDirectory=, if it is there."""
    usual = os.path.join(os.environ.get("CONFIGURATION_DIRECTORY", ""), "weighthost.toml")
    return flags.config or (usual if os.path.isabs(usual) and os.path.lexists(usual) else None)


def _usual_state(socket: str) -> str | None:
    """systemd's StateDirectory= or, since a reboot empties /run, a folder in the user's home."""
    if given := os.environ.get("STATE_DIRECTORY"):
        return given
    if not socket.startswith("/run/"):
        return None
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return f"{home}/weighthost{socket}"


def read_settings(flags: Flags) -> Settings:
    file = file_of(flags) or ""
    schema, values = _schema(file), _parse(file) if file else {}
    with _naming(file):
        top = _checked(values, schema, "")
    for key in ("device", "linger", "metrics", "log_format"):
        if getattr(flags, key) not in (None, ""):
            top[key] = schema[key](getattr(flags, key))
    socket = top.pop("socket", None)
    address = candidates(flags.socket or socket)[0]
    top["state"] = flags.state or top.get("state") or _usual_state(address.path)

    access = top.pop("access", {})
    attach = _take_rights(access, "attach", frozenset()).union(map(_group, flags.attach_group))
    load = _take_rights(access, "load", frozenset()).union(map(_group, flags.load_group))
    rules, preloads = {}, {}
    for name, model in top.pop("models", {}).items():
        rules[name] = Rule(_take_rights(model, "attach", attach), _take_rights(model, "load", load))
        if "source" in model:
            preloads[name] = Preload(**model)
        elif model:
            problem = f"it is missing, and {next(iter(model))} needs it"
            raise UsageError(f'{file}: models."{name}".source: {problem}')

    budgets = {PARKED: parse_size("25%")} | top.pop("budget", {})
    if flags.budget is not None:
        budgets["default"] = parse_size(flags.budget)
    warnings = [
        f"the budget for {tier} is {size.count} bytes; for gibibytes, write {size.count}GiB"
        for tier, size in budgets.items()
        if 0 < size.count < _LEAST_LIKELY_BYTES
    ]
    limits, most = Limits(**top.pop("limits", {})), open_files.most_clients()
    if limits.clients > most:
        warnings.append(f"the limit of {open_files.limit()} open files allows only {most} clients")
        limits = dataclasses.replace(limits, clients=most)
    return Settings(
        address=address,
        access=Access(os.geteuid(), Rule(attach, load), rules),
        limits=limits,
        budgets=budgets,
        preloads=preloads,
        warnings=tuple(warnings),
        **top,
    )
