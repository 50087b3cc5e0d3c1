"""What the rows of the table are given, and what they share."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from opgen.ir import build, dtypes, meta
from opgen.ir.node import Kind, Node
from opgen.transforms.numpy_code import float8
from opgen.transforms.pytorch.tensors import Unsupported
from opgen.transforms.tracer import Recorder

Rows = dict[str, Callable[..., Any]]


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in dtypes.KINDS:
        raise Unsupported(f"{dtype} is no type that kernels hold")
    return name


@cache
def saturates(dtype: str) -> bool:
    """Whether PyTorch's conversion to a float8 does, which depends on its release."""
    huge = torch.full((), 1e9, dtype=torch.float32, device="cpu")
    return bool(huge.to(getattr(torch, dtype)).float().isfinite())


def as_array(node: Node, dtype: str) -> Node:
    """`build.typed`, which also makes a 0-d array of a host value that has the type already."""
    if node.host and node.dtype is meta.dtype(dtype):
        node = build.rearrange(node, meta.literal((), Kind.ORDER))
    return build.typed(node, meta.dtype(dtype))


class Operator(NamedTuple):
    """One call of one."""

    trace: Recorder
    name: str
    dtype: str  # of the first result
    rounds: bool

    @property
    def is_real(self) -> bool:
        return dtypes.KINDS[self.dtype] is Kind.REAL

    def operand(self, value: Any) -> Node:
        """A tensor or a number, as the kind of the result unless that is bool."""
        return self._as_result(self.trace.lift(value))

    def _as_result(self, node: Node) -> Node:
        kind = dtypes.KINDS[self.dtype]
        return node if kind is Kind.BOOL else build.convert(node, kind)

    def decisive(self, value: Any) -> Node:
        """An operand of a step function, where a last digit can change the whole result."""
        if not isinstance(value, torch.Tensor) or self.trace.lift(value).host:
            return self.operand(value)
        return self._as_result(self.exact(value, value.dtype))

    def exact(self, value: Any, dtype: torch.dtype) -> Node:
        """The value that PyTorch would hold in `dtype`, for work that rounding decides."""
        node, name = self.trace.lift(value), dtype_name(dtype)
        held = not node.host and self.trace.example(node.dtype) == name
        if node.kind is Kind.REAL and not node.host:
            node = self.trace.types.floats.exact(node)
        if name in dtypes.FLOAT8 and not held and not saturates(name):
            return float8.overflowing(node, name)
        return node if held else build.store_as(node, dtypes.KINDS[name], meta.dtype(name))


def position(tensor: Any, dim: int, extra: int = 0) -> int:
    """An axis, counted from the first."""
    rank = max(tensor.ndim + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for a tensor of {tensor.ndim} axes")
    return int(dim % rank)


def axes_of(tensor: Any, dim: Any) -> Node:
    """None and an empty list both mean every axis."""
    listed = [dim] if isinstance(dim, int) else dim
    given = meta.literal(tuple(listed), Kind.AXES) if listed and tensor.ndim else meta.ABSENT
    return meta.axes(given, tensor.node.shape)
