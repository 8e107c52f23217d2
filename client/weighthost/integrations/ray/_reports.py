"""What a fleet's verbs return. These are the objects of `weightctl fleet ... --json`."""

from dataclasses import dataclass

from weighthost.errors import WeightHostError


@dataclass(frozen=True, kw_only=True)
class NodeVersion:
    """A version that a node holds. Its number is that node's own, so compare the digests."""

    name: str
    version: int
    state: str
    digest: str | None
    files_digest: str | None
    devices: tuple[str, ...]
    bytes: int
    clients: int


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    """`outcome` is "promoted", "staged", "unloaded", "unchanged", "failed" or "skipped".

    `reason` explains the last two. A skipped node is `missed`, unless it is the head or another
    node stands for its daemon. `versions` are those that the node holds afterwards.
    """

    node: str
    hostname: str
    address: str
    id: str
    outcome: str
    reason: str | None = None
    missed: bool = False
    read_source: bool = False
    received_bytes: int = 0
    versions: tuple[NodeVersion, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FleetReport:
    """`digest` is that of the version which the verb was about, if there is one."""

    name: str | None
    digest: str | None
    nodes: tuple[NodeReport, ...]

    @property
    def failed(self) -> tuple[NodeReport, ...]:
        return tuple(node for node in self.nodes if node.outcome == "failed")

    @property
    def missed(self) -> tuple[NodeReport, ...]:
        return tuple(node for node in self.nodes if node.missed)


class FleetError(WeightHostError):
    """Some nodes have failed. `report` says what became of every node."""

    code = "fleet"

    def __init__(self, message: str, report: FleetReport | None = None) -> None:
        super().__init__(message)
        self.report = report
