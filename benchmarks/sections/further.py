"""What a further client adds

Four separately started workers import torch and start CUDA. Then each in turn gets a runner for the
reference model and calls it, as in `weightctl demo`. The figures are what the second to the fourth
added, so they leave the CUDA context out. Memory is the whole device's by NVML, or on the CPU the
processes' PSS.
"""

from collections.abc import Iterator

from benchmarks import meters
from benchmarks.contest import OURS
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from weighthost.demo import trial
from weighthost.demo.bench import Bench

PACKAGES = ("reference",)

STOCK, IPC = "The stock loader", f"{OURS} with `ipc` handles"
STEADY, PEAK = "Steady", "Peak"


def measure(run: Run, record: Record) -> None:
    path, count = str(run.reference.path), min(4, max(run.sizes.workers))
    with Bench(lambda _: None) as bench:
        trials = {STOCK: trial.stock_trial(bench, path, run.device, count)}
        for row, handles in ((OURS, None), (IPC, "ipc"))[: 1 + (run.device == "cuda")]:
            meters.settle(run.device)
            trials[row] = trial.shared_trial(bench, path, run.device, count, handles)
    for row, measured in trials.items():
        if len(measured.outputs | trials[STOCK].outputs) > 1:
            raise AssertionError(f"{row} gave other outputs than the stock loader")
        record.add(row, STEADY, "B", [each.added_bytes for each in measured.workers[1:]])
        record.add(row, PEAK, "B", [each.peak_bytes for each in measured.workers[1:]])


def compare(record: Record) -> Iterator[Comparison]:
    for row in record.rows(PEAK):
        if row != STOCK:
            highest = max(record.figure(row, PEAK).samples)
            yield Comparison(f"{row}: the highest peak", highest, "B", at_most=128 << 20)
