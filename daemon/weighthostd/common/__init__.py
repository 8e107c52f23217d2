"""What every part of the daemon may use, and what knows nothing of models.

`logs` and `metrics` report. `async_io` reads channels from coroutines, and `job_channel` makes the
channel to a subprocess. `open_files` shares the limit of file descriptors out.
"""
