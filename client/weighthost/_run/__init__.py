"""Running a program that is not edited on shared weights.

`weightctl run` starts the command with `site/` on its PYTHONPATH. In each Python, the sitecustomize
there waits for torch to be imported, and then calls `install`. From then on `calls` sees each
module's first call, and `program` has a `look` at the whole model: that shares its `weights` by
their content, unless they are `pinned`, and reports what stays private. Models that the program
only keeps get their look then too. All else is a short cut, which shares earlier or spares the
reading. `following` adds the patches for `--follow`.
"""
