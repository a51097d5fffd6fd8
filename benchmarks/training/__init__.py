"""The training benchmark: `python -m benchmarks.training`."""
