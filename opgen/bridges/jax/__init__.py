"""JAX: ops as one primitive, which XLA runs through one FFI handler."""
