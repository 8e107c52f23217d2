"""Copying a version from one daemon to others, whatever moves the bytes.

A route opens an `Outgoing` beside the daemon that has the version, and an `Incoming` beside each
of the others. Then, for each shard:

1. `Incoming.begin` names the parts that its daemon may have already.
2. `Incoming.reserve` takes the source's digests of those, and names the parts that it lacks.
3. The route moves the chunks of those parts.
4. `Incoming.finish` checks them against the source's checksums. The last shard stages it all.

The route promotes the version once every daemon has staged it.
"""
