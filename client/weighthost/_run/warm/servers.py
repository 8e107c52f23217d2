"""The servers that are known to import an application without preparing its imports."""

import itertools
import os
import sys

from . import surroundings

# With the module that each server's command imports first.
COMMANDS = {"gunicorn": "gunicorn.app.wsgiapp", "uvicorn": "uvicorn", "celery": "celery.bin.celery"}

# Parts of the options and settings by which they patch modules, or change variables, the path or
# the loggers. The workers of `--reload` and `--user` would import at another time or as another.
_PREPARING = (
    *("gevent", "eventlet", "env", "chdir", "pythonpath", "app-dir", "workdir", "paste"),
    *("log-config", "logconfig", "loader", "reload", "user", "uid", "python:", "file:"),
)


def name() -> str:
    """The server that this command runs, or ""."""
    program = os.path.basename(surroundings.program()[-1])
    return program if program in COMMANDS else ""


def application() -> tuple[str, str]:
    """The module that this command's server is to import, and its file of settings. Or ""."""
    server = name()
    if not server:
        return "", ""
    words = [*os.environ.get("GUNICORN_CMD_ARGS", "").split(), *sys.argv[1:]]
    words = [part for word in words for part in word.split("=", 1)]
    options = dict(itertools.pairwise(words))
    app, settings = "", ""
    if server == "celery":
        app = options.get("-A") or options.get("--app", "")
    else:
        app = next((word for word in words if _names_a_callable(word)), "")
    if server == "gunicorn":
        usual = "gunicorn.conf.py" if os.path.exists("gunicorn.conf.py") else ""
        settings = options.get("-c") or options.get("--config", usual)
    flags = [word for word in words if word[:1] == "-" or "gevent" in word or "eventlet" in word]
    is_short = any(flag[:2] in ("-e", "-u") for flag in flags)
    is_attached = server == "gunicorn" and any(flag[:2] == "-c" and flag[2:] for flag in flags)
    if is_short or is_attached or not has_plain_settings(" ".join([*flags, settings])):
        return "", ""
    return app.partition(":")[0], settings


def has_plain_settings(text: str) -> bool:
    for harmless in ("os.environ.get", "os.getenv", "preload"):
        text = text.replace(harmless, "")
    return not any(word in text for word in (*_PREPARING, "def "))


def _names_a_callable(word: str) -> bool:
    module, _, function = word.partition(":")
    parts = [*module.split("."), function.partition("(")[0]]
    return module != "unix" and all(part.isidentifier() for part in parts)
