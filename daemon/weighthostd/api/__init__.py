"""Serving clients: sockets, permission checks and replies.

The `Server` gives each client a `Session`, and passes its requests to the `Service`. That checks
the client's right, and then has `lifecycle/` or `memory/` do the work. `Leases` ties replicas to
the sessions that use them. `queries` answers the requests that change nothing.
"""
