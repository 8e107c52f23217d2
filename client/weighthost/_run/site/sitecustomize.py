"""Python runs this at its start under `weightctl run`, unless a launcher has changed PYTHONPATH."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    if "WEIGHTHOST_WARM" in os.environ:
        sys.path.insert(0, os.path.dirname(here))
        try:
            warm = __import__("warm")
        finally:
            del sys.path[0]
        warm.start()
    if "WEIGHTHOST_RUN" in os.environ:
        sys.path.insert(0, os.path.normpath(os.path.join(here, *[os.pardir] * 3)))
        try:
            __import__("_weighthost_start")
        finally:
            del sys.path[0]
    # The program sees the path, and gets the sitecustomize, that it would have had.
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
