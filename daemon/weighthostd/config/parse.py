"""Reading the configuration file. A mistake names its key."""

import difflib
import grp
import json
import math
import os
import pwd
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from weighthost._common import render
from weighthost._protocol.names import check_device, check_dtype, check_name
from weighthost._transport.address import candidates
from weighthost.errors import UsageError
from weighthostd.common import open_files
from weighthostd.config.access import Access, Rights, Rule
from weighthostd.config.settings import Settings
from weighthostd.config.sizes import Size, parse_size
from weighthostd.core.jobs import Preload
from weighthostd.core.pool import PARKED

T = TypeVar("T")

# Each costs the daemon two descriptors, and a few KiB.
MAX_CLIENTS = 4096
MAX_LEASES_PER_USER = 2048
LINGER_SECONDS = 60.0
LOADER_IDLE_SECONDS = 60.0
MAX_LOADS = 4
PARKED_BUDGET = "25%"

# No segment is smaller than a page, so a lower budget is a number whose unit was left out.
_LEAST_LIKELY_BYTES = 4096

_SCHEMES = ("s3", "gs", "az", "https", "http", "hf")

# What the daemon reads in systemd's ConfigurationDirectory=, if it is there.
FILE_NAME = "weighthost.toml"


@dataclass(frozen=True)
class Flags:
    """These override the file, but groups are added to its own."""

    config: str | None = None
    socket: str | None = None
    device: str | None = None
    budget: str | None = None
    linger: float | None = None
    metrics: str | None = None
    log_format: str | None = None
    attach_group: tuple[str, ...] = ()
    load_group: tuple[str, ...] = ()


class _Table:
    """Hands out each key checked, and at the block's end refuses any that nobody asked for."""

    def __init__(self, values: Mapping[str, Any], file: str, path: str = "") -> None:
        self.values, self._file, self._path = values, file, path
        self._asked: list[str] = []

    def _name(self, key: str) -> str:
        return self._path + (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else f'"{key}"')

    def fail(self, key: str, problem: object) -> UsageError:
        return UsageError(render.plain(f"{self._file}: {self._name(key)}: {problem}"))

    def get(self, key: str, check: Callable[[Any], T]) -> T | None:
        self._asked.append(key)
        try:
            return check(self.values[key]) if key in self.values else None
        except UsageError as error:
            raise self.fail(key, error) from None

    def table(self, key: str) -> "_Table":
        values = self.get(key, _typed(dict, "a table")) or {}
        return _Table(values, self._file, f"{self._name(key)}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        for key in self.values:
            if kind is None and key not in self._asked:
                close = difflib.get_close_matches(key.lower(), self._asked, 1)
                hint = f"did you mean {close[0]}?" if close else f"use {', '.join(self._asked)}"
                raise self.fail(key, f"there is no such key; {hint}")


def _without_secrets(text: str) -> str:
    """Up to where a URL's password or query may begin."""
    return re.sub(r"(?<=://)(?:[^/]*@.*|([^?]*)\?.*)", r"\1...", text)


def _typed(kind: type[T], what: str) -> Callable[[Any], T]:
    def check(value: Any) -> T:
        if type(value) is not kind or value == "":
            raise UsageError(f"expected {what}, got {_without_secrets(repr(value)):.60}")
        return value

    return check


_string = _typed(str, "a string")


def _list(check: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    return lambda value: tuple(map(check, _typed(list, "a list, in [ ]")(value)))


def _choice(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value not in choices:
            raise UsageError(f"expected {' or '.join(choices)}, got {value!r:.60}")
        return str(value)

    return check


def _count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise UsageError(f"expected a whole number above 0, got {value!r:.60}")
    return value


def _seconds(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise UsageError(f"expected a number of seconds, got {value!r:.60}")
    return float(value)


def _device(value: Any) -> str:
    return "auto" if value == "auto" else check_device(_string(value))


def _endpoint(value: Any) -> tuple[str, int]:
    match = re.fullmatch(r"\[?([\w.:%-]*?)\]?:([0-9]{1,5})", str(value))
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise UsageError(f"expected HOST:PORT, such as 127.0.0.1:9464, got {value!r:.60}")
    return match[1], int(match[2])


def _identity(what: str, look_up: Callable[[str], int]) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if type(value) in (int, str) and str(value).isdecimal():
            return int(value)
        try:
            return look_up(_typed(str, f"a {what}'s name or number")(value))
        except (KeyError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"there is no {what} called {value}; create it first") from None

    return check


_user = _identity("user", lambda name: pwd.getpwnam(name).pw_uid)
_group = _identity("group", lambda name: grp.getgrnam(name).gr_gid)


def _rule(table: _Table, default: Rule) -> Rule:
    def rights(right: str, otherwise: Rights) -> Rights:
        users = table.get(f"{right}_users", _list(_user))
        groups = table.get(f"{right}_groups", _list(_group))
        if users is None and groups is None:
            return otherwise
        return Rights(frozenset(users or ()), frozenset(groups or ()))

    return Rule(rights("attach", default.attach), rights("load", default.load))


def _preload(table: _Table, path: Callable[[Any], str]) -> Preload | None:
    source = table.get("source", path)
    options: dict[str, Any] = {
        "weights": table.get("weights", path),
        "dtype": table.get("dtype", check_dtype),
        "devices": table.get("devices", _list(lambda each: check_device(_string(each)))),
        "handles": table.get("handles", _choice("vmm", "ipc")),
        "pin": table.get("pin", _typed(bool, "true or false")),
        **{option: table.get(option, _string) for option in ("key", "variant", "subfolder")},
    }
    given = {key: value for key, value in options.items() if value is not None}
    if source is None and given:
        raise table.fail("source", f"it is missing, and {next(iter(given))} needs it")
    return Preload(source, **given) if source else None


def _budgets(table: _Table) -> dict[str, Size]:
    budgets = {PARKED: parse_size(PARKED_BUDGET)}
    for key in table.values:
        try:
            size = parse_size(table.values[key])
            budgets[key if key in ("default", PARKED) else check_device(key)] = size
        except UsageError as error:
            raise table.fail(key, error) from None
    return budgets


def _parse(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read()
        return tomllib.loads(data.decode(json.detect_encoding(data)))  # PowerShell saves UTF-16.
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check --config") from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}); save it as that") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = data.split(b"\n")[int(number[1]) - 1].replace(b"\0", b"") if number else b""
        shown = _without_secrets(line.decode(errors="replace").strip())
        raise UsageError(render.plain(f"{path} is not valid TOML: {error}: {shown:.100}")) from None


def file_of(flags: Flags) -> str | None:
    usual = os.path.join(os.environ.get("CONFIGURATION_DIRECTORY", ""), FILE_NAME)
    return flags.config or (usual if os.path.isabs(usual) and os.path.lexists(usual) else None)


def read_settings(flags: Flags) -> Settings:
    file = file_of(flags)

    def path(value: Any) -> str:
        if scheme := re.match(r"([\w+.-]+)://", _string(value)):
            if scheme[1].lower() not in _SCHEMES:
                raise UsageError(f"expected a path, or one of {'://, '.join(_SCHEMES)}://")
            return str(value)
        return os.path.join(os.path.dirname(os.path.abspath(file or "")), os.path.expanduser(value))

    with _Table(_parse(file) if file else {}, file or "") as top:
        socket, device = top.get("socket", path), top.get("device", _device)
        linger, metrics = top.get("linger", _seconds), top.get("metrics", _endpoint)
        log_format = top.get("log_format", _choice("text", "json"))
        idle = top.get("loader_idle", _seconds)
        with top.table("limits") as limits:
            loads = limits.get("loads", _count)
            clients, leases = limits.get("clients", _count), limits.get("leases_per_user", _count)
        budgets = _budgets(top.table("budget"))
        with top.table("access") as access:
            rule = _rule(access, Rule())
        rule = Rule(
            rule.attach | Rights(groups=frozenset(map(_group, flags.attach_group))),
            rule.load | Rights(groups=frozenset(map(_group, flags.load_group))),
        )
        models, rules, preloads = top.table("models"), {}, {}
        for name in models.values:
            models.get(name, lambda _: check_name(name))  # noqa: B023
            with models.table(name) as model:
                rules[name] = _rule(model, rule)
                if preload := _preload(model, path):
                    preloads[name] = preload
    linger = linger if flags.linger is None else flags.linger
    if flags.budget is not None:
        budgets["default"] = parse_size(flags.budget)
    warnings = [
        f"the budget for {tier} is {size.count} bytes; for gibibytes, write {size.count}GiB"
        for tier, size in budgets.items()
        if 0 < size.count < _LEAST_LIKELY_BYTES
    ]
    most = open_files.most_clients()
    if (clients or MAX_CLIENTS) > most:
        warnings.append(f"the limit of {open_files.limit()} open files allows only {most} clients")
    return Settings(
        address=candidates(flags.socket or socket)[0],
        access=Access(os.geteuid(), rule, rules),
        device=_device(flags.device or device or "auto"),
        linger_seconds=LINGER_SECONDS if linger is None else linger,
        log_format=flags.log_format or log_format or "text",
        metrics=_endpoint(flags.metrics) if flags.metrics else metrics,
        loader_idle_seconds=LOADER_IDLE_SECONDS if idle is None else idle,
        max_loads=loads or MAX_LOADS,
        max_clients=min(clients or MAX_CLIENTS, most),
        max_leases_per_user=leases or MAX_LEASES_PER_USER,
        budgets=budgets,
        preloads=preloads,
        warnings=tuple(warnings),
    )
