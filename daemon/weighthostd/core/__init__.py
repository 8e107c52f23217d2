"""Data types, states and rules, with no I/O, so that a test can drive them in memory.

A `Replica` is one version of a model on one device, and `replicas` has the tables of its states.
The `Catalog` says which replicas each name has, and the `Pool` counts the users of each part of
their memory. `eviction` says which replicas leave first, `gathering` collects a version's shards,
and `jobs` has the messages to and from the daemon's subprocesses.
"""
