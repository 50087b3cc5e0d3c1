"""The published measurements. Each module prints one table: `python -m benchmarks.NAME`."""
