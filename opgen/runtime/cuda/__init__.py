"""The `cuda` and `cuda-sim` back ends."""
