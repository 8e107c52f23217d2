"""weighthost's figures, each beside its rivals' in the same run.

`python -m benchmarks` measures the `sections` and writes a results file. `python -m
benchmarks.report` draws docs/benchmarks.md from the results files.
"""
