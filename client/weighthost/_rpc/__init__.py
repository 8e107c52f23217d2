"""Talking to the daemon, and keeping leases.

A `Contact` holds what the caller said about the daemon, and makes a `Connection`: one session, with
one request at a time. All waiting is bounded by a `Deadline`. `Admin` makes a connection for each
verb. A `Lease` keeps its connection for as long as the process uses a version, and one thread, the
lease monitor, listens on all of them and renews them after the daemon's restart. That thread
also keeps the process's registration, in `presence`.
"""
