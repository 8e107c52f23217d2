"""Tokens a second of `vllm serve`: with `--load-format weighthost`, and stock.

Both servers stay up, and take turns. Exits with 1 if a ratio of the medians is below `LEAST`.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "support"))

from checkpoints import KINDS, SIZES, make
from servers import HOSTED, Server

from processes import Daemon

LEAST = 0.98
BATCHES = 1, 32


def tokens_a_second(server, batch, tokens):
    began = time.perf_counter()
    answers = server.complete([[1, 2, 3 + each] for each in range(batch)], tokens)
    return sum(map(len, answers)) / (time.perf_counter() - began)


def compare(stock, hosted, batch, tokens, rounds):
    samples = {stock: [], hosted: []}
    for _ in range(1 + rounds):  # The first warms up.
        for server, speeds in samples.items():
            speeds.append(tokens_a_second(server, batch, tokens))
    theirs, ours = (statistics.median(speeds[1:]) for speeds in samples.values())
    print(f"batch {batch}: stock {theirs:.0f}, weighthost {ours:.0f}, ratio {ours / theirs:.3f}")
    return ours / theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--kind", choices=KINDS, default="plain")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        make(folder, 1, given.size, **KINDS[given.kind])
        daemon = running.enter_context(contextlib.closing(Daemon())).start()

        def start(*flags):
            memory = f"--kv-cache-memory-bytes={4 << 30}", "--gpu-memory-utilization=0.35"
            server = Server(daemon, "cuda", folder, *memory, *flags)
            return running.enter_context(contextlib.closing(server))

        stock, hosted = (each.ready() for each in [start(), start(*HOSTED)])
        ratios = [compare(stock, hosted, batch, given.tokens, given.rounds) for batch in BATCHES]
    return int(min(ratios) < LEAST)


if __name__ == "__main__":
    sys.exit(main())
