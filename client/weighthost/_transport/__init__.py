"""The two sockets between a client and the daemon.

An `Address` names them. Requests and replies travel over ZeroMQ, on a `Dealer`. ZeroMQ can neither
pass a file descriptor nor tell that a peer has gone, so a plain Unix socket does both: a `Channel`
sends frames with descriptors on it. The daemon reaches its loaders over channels too.
"""
