"""Importing this registers opgen's handler with XLA, for programs that were compiled elsewhere."""

from opgen.bridges.jax import handler

handler.load()
