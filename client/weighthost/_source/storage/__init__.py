"""Sources in object storage and on web servers, which the caller reads.

`stores` pins each object to one version, streams its ranges to the loader, and lists a bucket.
`blocks` hashes the objects whose tags prove nothing, and `web` adds redirects. `clients` finds the
endpoint and the credentials, and `failures` words the errors so that no secret is in them.
"""
