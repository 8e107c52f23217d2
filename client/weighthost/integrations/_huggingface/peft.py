"""PEFT: processes that merge the same adapter share the merged weights."""

from typing import Any

from weighthost.integrations._adapters import rewriting, wrap


def _adapt(module: Any) -> None:
    for method in ("merge_adapter", "_unload_and_optionally_merge"):
        wrap(module.BaseTuner, method, rewriting)


ADAPTERS = (("peft.tuners.tuners_utils", _adapt),)
