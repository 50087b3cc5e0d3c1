"""Tracing PyTorch code. Nothing here is imported until the program has imported PyTorch."""
