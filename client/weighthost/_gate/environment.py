"""The variables that put the gate into the processes which this one starts."""

import os
import sys

LIBRARY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "gate.so")


def why_no_gate() -> str | None:
    if os.uname().machine != "x86_64":
        return "the gate is for x86-64 alone"
    glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ").split(".")
    if tuple(map(int, glibc[:2])) < (2, 35):
        return "the gate needs glibc 2.35 or later"
    if not os.path.exists(LIBRARY):
        return "the gate was not built; install a C compiler, and then weighthost again"
    return None


def variables() -> dict[str, str]:
    """Empty if this process has passed a gate on already, or if there is none."""
    if "WEIGHTHOST_GATE_CODE" in os.environ or why_no_gate():
        return {}
    # The supervisor runs without `site`, so that no customisation of the program's runs in it.
    folders = [os.path.dirname(os.path.dirname(os.path.dirname(LIBRARY))), *sys.path]
    path = [str(each) for each in folders if os.path.isabs(each)]
    code = f"import sys; sys.path += {path!a}; from weighthost._gate.supervisor import main; main()"
    return {
        "LD_AUDIT": ":".join(filter(None, [os.environ.get("LD_AUDIT"), LIBRARY])),
        "WEIGHTHOST_GATE_PYTHON": sys.executable,
        "WEIGHTHOST_GATE_CODE": code,
    }
