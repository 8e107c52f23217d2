"""Python runs this at its start under `weightctl run`. It does nothing until torch is imported."""

import os
import sys


def _install(_: object) -> None:
    import json
    import warnings

    options = json.loads(os.environ["WEIGHTHOST_RUN"])
    try:
        import weighthost
    except ImportError as error:
        if options.get("strict"):
            raise
        message = f"weighthost: nothing is shared, since {sys.executable} cannot import it: {error}"
        warnings.warn(message, stacklevel=1)
    else:
        weighthost.install(**options)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # Importing the weighthost package would cost every Python its time, and may be impossible.
    sys.path.insert(0, os.path.join(here, os.pardir, os.pardir, "_common"))
    try:
        from _weighthost_imports import when_imported  # type: ignore[import-not-found]
    finally:
        del sys.path[0]
    if "WEIGHTHOST_RUN" in os.environ:
        when_imported("torch", _install)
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
