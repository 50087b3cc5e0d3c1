"""The `cpu` back end: SIMD kernels on a thread pool."""
