"""Loading one file with weighthost and with each rival, for the sections that compare loads."""

import contextlib
from collections.abc import Callable, Iterator

from benchmarks import clients, devices, rivals
from benchmarks.checkpoints import File
from benchmarks.daemons import Daemon
from benchmarks.results import Record
from benchmarks.rivals import RIVALS, Rival, Settings
from benchmarks.run import Run
from benchmarks.workers import Worker

OURS = "weighthost"
RATE, FILL, COMMAND = "Rate", "First byte to ready", "Whole command"

Evict = Callable[[], None] | None


def ceiling(run: Run, record: Record, row: str, device: str, size: int) -> None:
    with record.attempt(row), Worker() as worker:
        record.add(row, RATE, "B/s", worker.call(devices.copy_rates, device, size, 3))


def add_load(record: Record, row: str, file: File, seconds: float) -> None:
    record.add(row, RATE, "B/s", [file.contents.size / seconds])
    record.add(row, FILL, "s", [seconds])


def load_ours(run: Run, record: Record, file: File, device: str, evict: Evict = None) -> None:
    with record.attempt(OURS), Daemon(device) as daemon, run.worker(device) as worker:
        for _ in run.rounds(seconds=6):
            daemon.rest()
            if evict:
                evict()
            whole, _ = daemon.weightctl("load", file.path, "--name", "weights")
            fill = daemon.fill_seconds("weights")
            worker.call(clients.visit, daemon.socket, "weights", file.contents, device)
            daemon.client.unload("weights", force=True)
            add_load(record, OURS, file, fill)
            record.add(OURS, COMMAND, "s", [whole])


def load_rivals(
    run: Run, record: Record, file: File, device: str, evict: Evict = None
) -> tuple[Rival, Settings] | None:
    """Returns the fastest, with its best settings."""
    best = {}
    for rival in (each for each in RIVALS if device in each.devices):
        with record.attempt(rival.name), _loader(rival, device, evict) as load:
            trial = run.small if rival.slow and not evict else file
            settings = _tune(record, rival, load, trial, rival.cold if evict else rival.warm)
            for _ in run.rounds(seconds=2.5):
                add_load(record, rival.name, file, load(settings, file))
            best[record.median(rival.name, FILL)] = rival, settings
    return best[min(best)] if best else None


def fastest_rate(record: Record) -> float:
    return record.most((rival.name for rival in RIVALS), RATE)


@contextlib.contextmanager
def _loader(rival: Rival, device: str, evict: Evict) -> Iterator[Callable[[Settings, File], float]]:
    """A function that times one load. After a failure it goes on in a new worker."""
    worker = Worker()

    def load(settings: Settings, file: File) -> float:
        nonlocal worker
        if evict:
            evict()
        try:
            timing = worker.call(rivals.load, rival, settings, file, device)
        except Exception:
            worker.close()
            worker = Worker()
            raise
        return timing.ready - timing.first_byte

    try:
        yield load
    finally:
        worker.close()


def _tune(
    record: Record,
    rival: Rival,
    load: Callable[[Settings, File], float],
    file: File,
    choices: tuple[Settings, ...],
) -> Settings:
    rates: dict[int, float] = {}
    told: dict[int, str] = {}
    # The first load also warms the library up, so its settings get a second turn.
    for index in (*range(len(choices)), 0):
        shown = ", ".join(f"`{key}={value!r}`" for key, value in choices[index].items())
        try:
            rates[index] = file.contents.size / load(choices[index], file)
            told[index] = f"{shown or 'defaults'}: {rates[index] / 1e9:.1f} GB/s"
        except TimeoutError:
            record.fail(f"{rival.name} with {shown or 'defaults'}")
            break
        except Exception:
            record.fail(f"{rival.name} with {shown or 'defaults'}")
    if not rates:
        raise RuntimeError(f"{rival.name} works with none of its settings")
    ranked = sorted(rates, key=lambda index: -rates[index])
    record.notes[f"Settings of {rival.name}, best first"] = "; ".join(map(told.__getitem__, ranked))
    return choices[ranked[0]]
