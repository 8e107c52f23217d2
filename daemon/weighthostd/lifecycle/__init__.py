"""Loading, publishing, unparking, rolling back and recovering versions, for one `Daemon`.

Whatever fills segments does so through a `Reservation`: it is offered the parts that it may reuse,
reserves room for the rest, and hands over what it has made. A load and a publication use a
`NewVersion`, which ends by entering the catalog. `unparking` uses a reservation to read a dropped
replica again. `preloads` keeps the configured models loaded, and `recovery` takes over from the
previous daemon.
"""
