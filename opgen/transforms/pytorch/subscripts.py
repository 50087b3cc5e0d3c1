"""PyTorch's rules for a subscript, where they are not NumPy's."""

from __future__ import annotations

from typing import Any

import torch

from opgen.transforms.pytorch.tensors import TensorTracer


def _checked(item: Any) -> Any:
    if isinstance(item, slice) and item.step is not None and int(item.step) <= 0:
        raise ValueError("step must be greater than zero")
    if not isinstance(item, TensorTracer) or item.node.host:
        return item
    if item.dtype is torch.uint8:  # a mask
        return item.bool()
    if item.ndim and item.dtype not in (torch.int64, torch.int32, torch.bool):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    return item


def checked_index(index: Any) -> Any:
    """A list of anything but numbers counts as a tuple."""
    if isinstance(index, list) and any(map(_is_a_whole_item, index)):
        index = tuple(index)
    return tuple(map(_checked, index)) if isinstance(index, tuple) else _checked(index)


def _is_a_whole_item(item: Any) -> bool:
    if isinstance(item, TensorTracer):
        return not item.node.host
    return item is None or item is ... or isinstance(item, slice | list | tuple)
