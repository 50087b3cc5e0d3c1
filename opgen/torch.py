"""Importing this registers opgen's operators, so that PyTorch can load a graph that calls them."""

import opgen.bridges.pytorch.tensors  # noqa: F401
