"""`weightctl demo`, and the steps of it that `python -m weighthost.demo` runs one by one.

A `trial` starts a daemon and workers on a `bench`, and reads their `memory` from outside.
Nothing in this package is a public interface.
"""
