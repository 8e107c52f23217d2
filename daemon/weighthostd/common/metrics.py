"""Prometheus's view of the daemon."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import prometheus_client
from prometheus_client.core import CollectorRegistry, Counter, GaugeMetricFamily, Histogram
from prometheus_client.registry import Collector

from weighthost._protocol.reports import DaemonStatus, ModelInfo, ProcessInfo

# For each version on each device: the metric's name, its help, and its value.
_OF_A_MODEL: list[tuple[str, str, Callable[[ModelInfo], int]]] = [
    ("bytes", "A version's weights.", lambda m: m.bytes),
    ("clients", "A version's leases.", lambda m: len(m.clients)),
    ("sleeping_clients", "Leases that sleep.", lambda m: sum(c.asleep for c in m.clients)),
    ("private_bytes", "The most that one client keeps private.", lambda m: m.private_bytes),
    (
        "followers_behind",
        "Followers that are not on the current version.",
        lambda m: sum(bool(c.behind) for c in m.clients) + len(m.cut_off),
    ),
    ("fell_back", "1 where a restart lost a later version.", lambda m: bool(m.fell_back)),
]

# The same, summed over the processes that have one label.
_OF_A_PROCESS: list[tuple[str, str, Callable[[ProcessInfo], int]]] = [
    ("processes", "Processes that use weighthost, sharing or not.", lambda p: 1),
    ("processes_asleep", "Those that sleep.", lambda p: p.asleep),
    (
        "processes_behind",
        "Those that are not on a model's current version.",
        lambda p: any(use.behind for use in p.models),
    ),
    ("process_shared_bytes", "The weights that they share.", lambda p: p.shared_bytes),
    ("process_private_bytes", "The weights that they keep private.", lambda p: p.private_bytes),
]

# Clients choose their labels, and each label is five series. Further ones are summed as "other".
MAX_LABELS = 100


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        self.attach_seconds = Histogram(
            "weighthost_attach_seconds",
            "The daemon's time for an attach, with any wait for a parked model.",
            buckets=(0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.1, 1, 10, 100),
            registry=registry,
        )
        self.load_seconds = Histogram(
            "weighthost_load_seconds",
            "The time for a load that made a replica.",
            buckets=(0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
            registry=registry,
        )
        self.wake_seconds = Histogram(
            "weighthost_wake_seconds",
            "The time that a sleeping client took to wake.",
            buckets=(0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
            registry=registry,
        )
        self.errors = Counter(
            "weighthost_errors", "Refused and failed requests.", ["code"], registry=registry
        )

    def text(
        self, status: DaemonStatus, models: Sequence[ModelInfo], processes: Sequence[ProcessInfo]
    ) -> str:
        parts: list[Collector] = [_Snapshot(status, models, processes), self._registry]
        return b"".join(map(prometheus_client.generate_latest, parts)).decode()


@dataclass(eq=False)
class _Snapshot(Collector):
    status: DaemonStatus
    models: Sequence[ModelInfo]
    processes: Sequence[ProcessInfo]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self.status
        for name, text, value in (
            ("ready", "1 while every configured model can be attached.", status.ready),
            ("clients", "Leases, on all models.", status.clients),
            ("saved_bytes", "Against a private copy for each client.", status.saved_bytes),
            ("deduplicated_bytes", "By holding equal tensors once.", status.deduplicated_bytes),
        ):
            yield GaugeMetricFamily(f"weighthost_{name}", text, float(value))

        for name, text in (("resident_bytes", "What is held."), ("budget_bytes", "What may be.")):
            gauge = GaugeMetricFamily(f"weighthost_{name}", text, labels=["device"])
            for device in status.devices:
                if (size := getattr(device, name)) is not None:
                    gauge.add_metric([device.device], size)
            yield gauge

        labels = ["model", "version", "device", "state"]
        # Shards on one device have the same labels, so they make one series.
        series: dict[tuple[str, ...], list[ModelInfo]] = {}
        for model in self.models:
            key = model.name, str(model.version), model.device, model.state
            series.setdefault(key, []).append(model)
        for name, text, measure in _OF_A_MODEL:
            gauge = GaugeMetricFamily(f"weighthost_model_{name}", text, labels=labels)
            combine = max if name in ("private_bytes", "fell_back") else sum
            for values, shards in series.items():
                gauge.add_metric(values, float(combine(map(measure, shards))))
            yield gauge
        yield from self._by_label()

    def _by_label(self) -> Iterator[GaugeMetricFamily]:
        groups: dict[str, list[ProcessInfo]] = {}
        for process in self.processes:
            groups.setdefault(process.label, []).append(process)
        for label in sorted(groups, key=lambda label: (-len(groups[label]), label))[MAX_LABELS:]:
            rest = groups.pop(label)
            groups.setdefault("other", []).extend(rest)
        for name, text, measure in _OF_A_PROCESS:
            gauge = GaugeMetricFamily(f"weighthost_{name}", text, labels=["label"])
            for label, group in groups.items():
                gauge.add_metric([label], float(sum(map(measure, group))))
            yield gauge
