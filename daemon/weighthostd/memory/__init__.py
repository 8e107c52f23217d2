"""Keeping to the memory budgets by parking models.

`Budgets` says how much each tier may hold. A request for room goes to the `Evictor`. Its
`Departures` take idle replicas in the order of `core/eviction`, and have the `Mover` move each to
host memory, or drop it if it can be read again. Where no idle replica is left, the evictor asks
clients to sleep, waits for loads under way, and at last refuses. `ahead` chooses what the mover
copies before anyone asks.
"""
