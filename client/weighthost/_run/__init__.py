"""Running a program that is not edited on shared weights.

`weightctl run` starts the command with `site/` on its PYTHONPATH. In each Python, the sitecustomize
there waits for torch to be imported, and then calls `install`. That patches the functions through
which weights arrive, and `following` adds the patches for `--follow`. The patches tell `program`,
which decides when a module has its final weights, and shares it then.
"""
