"""`weightctl demo`, and the steps of it that `python -m weighthost.demo` runs one by one.

Nothing in this package is a public interface.
"""
