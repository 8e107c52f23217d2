"""weighthost's figures, each beside its rivals' in the same run.

`python -m benchmarks` measures and writes a results file. `python -m benchmarks.report` draws
docs/benchmarks.md from the results files.
"""
