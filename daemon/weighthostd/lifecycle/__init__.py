"""Loading, publishing, unparking, rolling back and recovering versions.

Whatever fills segments does so through a `Reservation`: it is offered the parts that it may reuse
(`sharing`), reserves room for the rest, and hands over what it has made. `Loads` and `Publications`
use a `NewVersion`, which ends by entering the catalog. The `Unparker` uses a reservation to read a
dropped replica again. `Rollouts` chooses the current version, `Preloads` keeps the configured
models loaded, and `Recovery` takes over from the previous daemon. `assembly` builds them all.
"""
