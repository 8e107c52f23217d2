"""The loader: a subprocess that reads one source into segments, and hands them to the daemon."""
