"""Decompositions of our own, where PyTorch's would merge and divide more axes than they must."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opgen.transforms.pytorch.tensors import Invalid, Unsupported


def _normalised(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    """Over groups of channels and all later axes, with a weight and a bias for each channel."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise Invalid(f"a tensor of shape {x.shape} has no {groups} groups of channels")

    def grouped(each: Tensor, axis: int) -> Tensor:
        return each.unflatten(axis, (groups, x.shape[1] // groups))  # type: ignore[no-any-return,no-untyped-call]

    y = grouped(x.to(torch.promote_types(x.dtype, torch.float32)), 1)
    variance, mean = torch.var_mean(y, [*range(2, y.ndim)], correction=0, keepdim=True)
    y, along = (y - mean) * torch.rsqrt(variance + eps), (...,) + (None,) * (x.ndim - 2)
    y = y if weight is None else y * grouped(weight, 0)[along]
    y = y if bias is None else y + grouped(bias, 0)[along]
    return y.flatten(1, 2).to(x.dtype)


def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, *others: Any) -> Tensor:
    if mean is not None:
        raise Unsupported("it keeps running statistics")
    return _normalised(x, x.shape[1], weight, bias, eps=others[3])


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return _normalised(x, groups, weight, bias, eps)


DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
}
