"""Memory and speed of an unedited program

Workers of an unedited transformers program load the Llama one after another, on stock PyTorch and
under `weightctl run --strict`. Memory is the whole GPU's by NVML, or on the CPU the workers' PSS.
"Each further worker" is the slope from the fewest workers to the most. A call is one forward pass
over 16 tokens, and the two programs take turns.
"""

import contextlib
from collections.abc import Iterator, Sequence

from benchmarks import meters, programs
from benchmarks.daemons import Daemon
from benchmarks.programs import COLD, STOCK, Program
from benchmarks.results import Comparison, Record
from benchmarks.run import Run

PACKAGES = ()

CALL = "Time per call"

# The numbers of workers at which memory is measured. Eight stock workers do not fit on a GPU.
_COUNTS = {STOCK: (1, 2), COLD: (1, 2, 8)}
_CALLS_PER_REPEAT = 20


def measure(run: Run, record: Record) -> None:
    record.notes["The Llama"] = str(run.weights)
    with contextlib.ExitStack() as owned:
        daemon = owned.enter_context(Daemon(run.device))
        commands = programs.commands(run, daemon)
        groups = {
            row: [
                owned.enter_context(Program(run, [*commands[row], "wait"]))
                for _ in range(min(max(counts), max(run.sizes.workers)))
            ]
            for row, counts in _COUNTS.items()
        }
        for program in groups[STOCK] + groups[COLD]:
            owned.callback(program.dismiss)
            program.reply()
        tokens = [_load(run, record, daemon, row, group) for row, group in groups.items()]
        if len(tokens[0] | tokens[1]) != 1:
            raise AssertionError("the workers' first tokens differ")
        # Two of each, since one process can be a few percent slower than its like throughout.
        for turn in range(2 + _CALLS_PER_REPEAT * run.sizes.repeats):
            steps = {row: group[-1 - turn % 2].step() for row, group in groups.items()}
            if len({token for token, _ in steps.values()}) != 1:
                raise AssertionError("the two programs answer differently")
            if turn >= 2:
                for row, (_, seconds) in steps.items():
                    record.add(row, CALL, "s", [seconds])


def _load(run: Run, record: Record, daemon: Daemon, row: str, group: Sequence[Program]) -> set[int]:
    """Have each load the model in turn. Returns their first tokens."""
    pids: list[int] = []

    def used() -> int:
        daemon.rest()
        meters.settle(run.device)
        return meters.used_bytes(run.device, pids)

    before, tokens, curve = used(), set(), {}
    for count, program in enumerate(group, 1):
        token, pid, _ = program.step()
        tokens.add(token)
        pids.append(pid)
        if count in _COUNTS[row]:
            curve[count] = used() - before
    meters.add_curve(record, row, curve)
    return tokens


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison("Time per call, over stock's", record.ratio(COLD, STOCK, CALL))
