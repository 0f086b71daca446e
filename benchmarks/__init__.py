"""The scripts behind docs/benchmarks.md. Run them from the root, with `python -m`."""
