"""Each Python under `weightctl run` imports this at its start. It waits for torch to be imported.

There are two ways here. `weighthost.pth` works whatever a launcher does to PYTHONPATH. The
sitecustomize in `weighthost/_run/site` reaches a Python in which weighthost is not installed.
"""

import os
import sys


def _install(_: object) -> None:
    import json
    import warnings

    options = json.loads(os.environ.get("WEIGHTHOST_RUN", _AT_START))
    try:
        import weighthost
    except ImportError as error:
        message = f"weighthost: nothing is shared, since {sys.executable} cannot import it: {error}"
        if options.get("strict"):
            raise ImportError(message) from error
        warnings.warn(message, stacklevel=1)
    else:
        weighthost.install(**options)


# A program may clear its environment before it imports torch.
_AT_START = os.environ["WEIGHTHOST_RUN"]

# Importing the weighthost package would cost every Python its time, and may be impossible.
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "weighthost", "_common"))
try:
    from _weighthost_imports import when_imported  # type: ignore[import-not-found]
finally:
    del sys.path[0]
when_imported("torch", _install)
