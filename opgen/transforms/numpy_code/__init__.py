"""Tracing NumPy code, with the values that NumPy gives."""
