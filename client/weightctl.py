"""The `weightctl` command's entry point.

It lies outside the package, so that a Ctrl-C during the package's import prints no traceback.
"""

import os
import signal
import sys


def main() -> None:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.argv[1:2] == ["run"] and "--warm" in sys.argv:
        _run_at_once(sys.argv[2:])
    from weighthost._cli import main as commands

    signal.signal(signal.SIGINT, handler)
    commands.main()


def _run_at_once(words: list[str]) -> None:
    """Do `run --warm` without importing click and the package, which take a tenth of a second.

    Returns if anything is unusual or wrong, and leaves that to `weighthost._cli.run`.
    """
    options: dict[str, object] = {}
    variables = {"WEIGHTHOST_WARM": "1"}
    while words and words[0].startswith("-"):
        match words:
            case ["--", *words]:
                break
            case ["--warm" | "--follow" | "--strict" as flag, *words]:
                options[flag.removeprefix("--")] = True
            case ["--label", label, *words]:
                options["label"] = label
            case ["--socket", path, *words] if path:
                variables["WEIGHTHOST_SOCKET"] = os.path.abspath(path)
            case ["--sleep-after", seconds, *words] if seconds.isdecimal() and int(seconds):
                options["sleep_after"] = int(seconds)
            case _:
                return
    if not (options.pop("warm", False) and words):
        return
    site = {"__file__": os.path.join(os.path.dirname(__file__), "weighthost/_run/site/__init__.py")}
    with open(site["__file__"]) as source:
        exec(source.read(), site)
    site["pass_on"](options, with_mps=False)  # type: ignore[operator]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, os.environ | variables)
    except (OSError, ValueError):
        return
