"""One version on every node of a Ray cluster: what `weightctl fleet` does.

For the length of one verb, `_nodes` keeps an `Agent` on each node, which is a client of that node's
daemon. `_choice` decides from their histories which version is meant. A `Rollout` then stages it on
every node, moves the bytes to those that lack it, and promotes it once all have it. Between
commands, `_keeper` gives the promoted version to the nodes that have missed it.
"""

from weighthost.integrations.ray._fleet import Fleet
from weighthost.integrations.ray._reports import FleetError, FleetReport, NodeReport, NodeVersion

__all__ = ["Fleet", "FleetError", "FleetReport", "NodeReport", "NodeVersion"]
