"""Putting any CUDA program to sleep from outside, behind a gate at the driver's entry.

`weightctl run --sleep-after` has the dynamic linker load `gate.c`, which sees every call of the
driver. When a process starts CUDA, the gate starts a `supervisor` for it, which steers the gate
over a `link`. Once `rules` say so, the supervisor shuts the gate and has the `driver` suspend the
contexts. The next call waits at the gate until they are back.

That caller may hold any lock, Python's included. So a wake needs nothing of the program: the
supervisor gets shared weights back by their `claim`, and maps them on the gate's own thread. A
process that shares weights tells its supervisor of them through `requests`.
"""
