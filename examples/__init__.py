"""Programs to read and run. Some benchmarks import them."""
