"""Tracing Python functions into graphs: fuse, grad, vjp, jvp and vmap."""
