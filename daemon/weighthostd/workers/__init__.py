"""Starting and supervising the daemon's subprocesses.

All work on a model's bytes is a job for a loader. A `LoaderPool` bounds how many jobs of one type
run at a time, keeps one loader warm, and has the one loop that reads a loader's replies. `Loaders`
has a pool for each type of job, and answers what a load asks for. `Digests` decides when digests
are taken. An IPC holder does no jobs, and lives for as long as the ipc segments that it allocated.
"""
