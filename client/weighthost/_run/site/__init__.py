"""The folder that `weightctl run` puts on PYTHONPATH, for its sitecustomize."""
