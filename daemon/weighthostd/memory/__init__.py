"""Keeping to the memory budgets by parking models.

`Budgets` says how much each tier may hold. A request for room goes to the `Evictor`, which takes
idle replicas in the order of `core/eviction`. The `Parker` moves each to host memory, or drops it
if `SourceChecks` finds that it can be read again. Where no idle replica is left, the evictor asks
clients to sleep (`sleepers`), waits for loads under way, and at last refuses (`refusals`).
"""
