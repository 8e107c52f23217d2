"""Sharing what a process has loaded by itself, with the processes that load the same.

Such tensors are hosted as a build, under a name that is made from a key. `builds.get_or_build` lets
one process make it while the others wait, and then attaches them all. There are three kinds of key:
the tensors' own bytes (`content`), a library's files and options (`loads`), and the origin of
tensors that are shared already, with the conversion to apply (`conversions`). The last two spare a
further process the work. `private` tells of what is not shared. `aliased` finds the views that keep
a process from sleeping.
"""
