"""The folder that `weightctl run` puts on PYTHONPATH. Its files use only the standard library."""

import json
import os


def environment(options: dict[str, object]) -> dict[str, str]:
    """The variables with which a Python calls `weighthost.install` once it has imported torch."""
    here = os.path.dirname(os.path.abspath(__file__))
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != here]
    path = [here] if others == [""] else [here, *others]
    return {"WEIGHTHOST_RUN": json.dumps(options), "PYTHONPATH": os.pathsep.join(path)}
