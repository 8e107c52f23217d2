"""The folder that `weightctl run` puts on PYTHONPATH, for its sitecustomize."""

import json
import os
import sys
from collections.abc import Mapping

_SITE = os.path.dirname(os.path.abspath(__file__))


def pass_on(options: Mapping[str, object], *, with_mps: bool) -> None:
    """Have every Python that this process starts call `install` with these options."""
    if with_mps:
        from weighthost._run import mps  # It would slow the start of every verb of weightctl.

        os.environ.update(mps.environment())
    if options.get("sleep_after") is not None:
        _pass_on_gate()
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != _SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE] if others == [""] else [_SITE, *others])
    os.environ["WEIGHTHOST_RUN"] = json.dumps(options)


def _pass_on_gate() -> None:
    from weighthost._gate import environment

    if (why := environment.why_no_gate()) and "WEIGHTHOST_RUN" not in os.environ:
        print(f"weighthost: only shared weights can sleep, and no context: {why}", file=sys.stderr)
    os.environ.update(environment.variables())
