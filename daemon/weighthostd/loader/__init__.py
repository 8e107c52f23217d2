"""Code that runs only in the daemon's subprocesses, where it may parse files and use CUDA.

A loader (`__main__`) takes one job of `core/jobs` at a time. For a load, `formats/` says where each
tensor's bytes lie, `placement` chooses the devices, and `fill` makes the segments and hands them to
the daemon. `moves` parks and unparks segments, and `digests` hashes them. `holder` and
`inspection` are programs of their own.
"""
