"""Attaching to a model, and following its versions.

`attach` takes a lease and returns a `Model`, which is the program's handle on an `AttachedModel`.
That holds the `MappedVersion` in use and the modules bound to it, and every call enters its lock.
An update has three steps: a `Fetch` leases the new version on a thread of its own, the attached
model waits until no call runs, and it then swaps the weights in place or rebuilds at new addresses.
The `Follower` decides when that happens unasked, and `idle` finds a safe moment if no call comes.
`group` does it on all ranks of a group at once. The program's `callbacks` run afterwards.
"""
