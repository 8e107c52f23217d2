"""Keeping the catalog across restarts.

`DaemonState` joins the catalog to the pool: after each change it holds the parts that the replicas
need, writes the name's record, and wakes whoever waits for the name. The next daemon finds the
descriptions in `records`, the memory in systemd's store (`notify`), and in `liveness` whether a
client still holds a replica. `sources` tells whether a model's files are still what they were.
"""
