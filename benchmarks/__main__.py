"""`python -m benchmarks`."""

import multiprocessing
import multiprocessing.forkserver

if __name__ == "__main__":
    # Before this process imports torch, so that the two imports run side by side.
    multiprocessing.set_forkserver_preload(["torch", "benchmarks.sections"])
    multiprocessing.forkserver.ensure_running()

    from benchmarks.command import main

    main(prog_name="python -m benchmarks")
