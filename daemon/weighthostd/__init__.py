"""The weighthost daemon. Nothing in this package is a public interface.

`command` reads the flags, and `run` takes the sockets. A request comes in through `api/`, and
`lifecycle/` or `memory/` acts on the catalog in `core/`. All work on a model's bytes happens in a
subprocess: `workers/` starts it, and `loader/` is its code. `state/` keeps the catalog for the next
daemon.
"""
