"""Decompositions of our own, where PyTorch's need a reshape or an index that the table lacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opgen.transforms.pytorch.tensors import Unsupported


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x[(None,) * (len(repeats) - x.ndim)].clone()
    for dim, count in enumerate(repeats):
        if x.shape[dim] == 1 or not count:
            x = x.narrow(dim, 0, 1).expand(*x.shape[:dim], count, *x.shape[dim + 1 :]).clone()
        elif count > 1:
            x = torch.cat([x] * count, dim)
    return x


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if len(shifts) != len(dims or [0] * (x.ndim == 1)):
        raise Unsupported("it needs an axis for each shift")
    for shift, dim in zip(shifts, dims or [0]):
        cut = shift % max(x.shape[dim], 1)
        x = torch.cat(x.split_with_sizes([x.shape[dim] - cut, cut], dim)[::-1], dim) if cut else x
    return x.clone()


def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Unsupported("it needs `num_classes`")
    return (x.unsqueeze(-1) == torch.arange(num_classes, device=x.device)).long()


def _normalised(x: Tensor, first: int, weight: Any, bias: Any, eps: float) -> Tensor:
    """Over the axes from `first` on, with a weight and a bias for each channel."""
    y, along = x.to(torch.promote_types(x.dtype, torch.float32)), (...,) + (None,) * (x.ndim - 2)
    dims = [*range(first, x.ndim)]
    variance, mean = torch.var_mean(y, dims, correction=0, keepdim=True)
    y = (y - mean) * torch.rsqrt(variance + eps)
    y = y if weight is None else y * weight[along]
    return (y if bias is None else y + bias[along]).to(x.dtype)


def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, *others: Any) -> Tensor:
    if mean is not None:
        raise Unsupported("it keeps running statistics")
    return _normalised(x, 2, weight, bias, eps=others[3])


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    if groups != 1 and (groups != x.shape[1] or x.ndim < 3):
        raise Unsupported("it needs one group, or one for each channel")
    return _normalised(x, 1 if groups == 1 else 2, weight, bias, eps)


DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    "repeat": _repeat,
    "roll": _roll,
    "one_hot": _one_hot,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
}
