"""`weightctl demo`: the trial, told as it goes."""

import signal
import sys

import click

from weighthost._cli.display import table
from weighthost.demo import trial
from weighthost.demo.bench import Bench
from weighthost.errors import WeightHostError

WORKERS = 4


def show_demo(device: str) -> None:
    # As an exception, so that the processes and files are cleaned up then too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with Bench(click.echo) as bench:
        click.echo("Compiling the reference model. This takes a minute or a few.")
        device = trial.compile_reference(bench, "model.pt2", device)
        click.echo(f"\n{WORKERS} workers with PyTorch's own loader:")
        stock = trial.stock_trial(bench, "model.pt2", device, WORKERS)
        click.echo(f"\n{WORKERS} workers with weighthost:")
        click.echo(f"$ export WEIGHTHOST_SOCKET={bench.socket}")
        shared = trial.shared_trial(bench, "model.pt2", device, WORKERS)

    if len(shared.outputs | stock.outputs) != 1:
        raise WeightHostError(
            "the workers' outputs differ from the stock loader's; please report this, with what "
            "`weightctl doctor` prints"
        )

    def mebibytes(label: str, ours: int, theirs: int) -> tuple[str, str, str]:
        return label, f"{round(ours / 2**20):,} MiB", f"{round(theirs / 2**20):,} MiB"

    memory = "GPU memory" if device == "cuda" else "memory (PSS)"
    click.echo()
    table(
        [
            ("", "weighthost", "stock loader"),
            mebibytes(f"{memory} in all", shared.total_bytes, stock.total_bytes),
            mebibytes("  a further worker's model", shared.further_bytes, stock.further_bytes),
            mebibytes("  at its peak", shared.further_peak_bytes, stock.further_peak_bytes),
            ("time to a runner", *(f"{each.seconds * 1000:,.1f} ms" for each in (shared, stock))),
        ]
    )
    click.echo(
        f"\nAll {2 * WORKERS} outputs are bit-identical. The demo's files have been removed."
    )
