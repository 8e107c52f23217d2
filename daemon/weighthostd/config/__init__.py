"""Reading settings and rights.

`parse` turns the flags and the TOML file into one frozen `Settings`, which SIGHUP replaces whole.
So the rest of the daemon reads `DaemonState.settings` at each use. `access` says who is
at the other end of a socket, and what they may do.
"""
