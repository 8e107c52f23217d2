"""`weightctl run --warm`: starting a program by a fork from a parent that has done its imports.

All of this happens within sitecustomize, before Python turns to the program. The `command` asks for
a `parent` in the same `surroundings`. If one fits, the parent forks a `child`, which returns from
sitecustomize, so that Python itself runs the program as it is now. The command stays, and passes on
signals and the exit status. If none fits, the command makes a parent, and runs the program itself.

The parent reads the `program`'s source, or that of the application that one of the `servers` is to
load, and does the imports at its top. In `learning` it notes what each import `reads`, which a
later start must find equal. Running programs report their libraries' lazy `imports`, which the
parent does as well if nothing in the program could bear on them. So all is decided before the fork,
and a child checks nothing.

Importing the weighthost package takes longer than a warm start, and would show in the program.
So sitecustomize imports this folder alone, and its modules import each other by relative names.
"""

import os
import sys


def start() -> None:
    """Returns in the process that is to run the program."""
    role = os.environ.pop("WEIGHTHOST_WARM")
    before = set(sys.modules)
    if role.startswith("parent "):
        from . import parent

        _forget(set())
        parent.serve(role.removeprefix("parent "), before)
    else:
        from . import command

        _forget(set(sys.modules) - before)  # The program may have modules of the same names.
        command.start()


def _forget(names: set[str]) -> None:
    for name in list(sys.modules):
        if name in names or name.partition(".")[0] == __name__:
            del sys.modules[name]
