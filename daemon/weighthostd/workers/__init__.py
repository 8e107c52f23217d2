"""Starting and supervising the daemon's subprocesses.

All work on a model's bytes is a job for a loader. `Loaders` bounds how many jobs of one type run
at a time, keeps loaders warm, and answers what they ask for. `Digests` decides when digests are
taken. An IPC holder does no jobs, and lives for as long as the ipc segments that it allocated.
"""
