"""The stand-in for a tensor. It is a real `torch.Tensor`, with a shape and a dtype but no data."""

from __future__ import annotations

from functools import partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import private
from opgen.ir.node import Node
from opgen.transforms.diagnostics import refuse_leak
from opgen.transforms.numpy_code.calls import ARITHMETIC, OTHER_OPERATORS, Numeric
from opgen.transforms.numpy_code.tracers import ArrayTracer
from opgen.transforms.pytorch.arguments import leaves
from opgen.transforms.tracer import Level, Tracer

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_REFLECTED = {name: f"__r{method}__" for method, name in ARITHMETIC.items()}
_REFLECTED |= {OTHER_OPERATORS[method]: f"__{other}__" for method, other in _MIRRORED.items()}
_REFLECTED["power"] = "__rpow__"


class Unsupported(Exception):
    """Becomes a TraceError once it is out of PyTorch, whose operators swallow any TypeError."""


class Invalid(RuntimeError):
    """PyTorch itself refuses the call, on real tensors too."""


def is_numpy_array(value: object) -> bool:
    if isinstance(value, ArrayTracer):
        return not issubclass(value.stands_for(), np.generic)
    return isinstance(value, np.ndarray | list)


class TensorTracer(Numeric, Tensor):  # type: ignore[misc]
    """One whose node is a host node stands for a Python number on its way through PyTorch."""

    example: Tensor | None = None  # the real tensor, where this is an input of the graph
    is_view = False

    def __new__(cls, node: Node, level: Level, home: torch.device) -> TensorTracer:
        example = level.trace.example
        name = example(node.dtype)
        dtype = getattr(torch, name) if name else torch.get_default_dtype()
        with private.no_torch_function():
            made: TensorTracer = private.wrapper_subclass(
                cls, example(node.shape), dtype=dtype, device=home
            )
        return made

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """During a trace, its mode takes every call first."""
        refuse_leak()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tracer = next(each for each in leaves((args, kwargs)) if isinstance(each, Tracer))
        return tracer.trace.torch.dispatch(op, args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """An argument passes for its subclass, such as `Parameter`, unless that is a fake too."""
        kind = type(self.example)
        poses = getattr(kind, "__torch_dispatch__", None) is Tensor.__torch_dispatch__
        return kind if poses else TensorTracer

    def __getattr__(self, name: str) -> Any:
        """The caller may have set attributes on an argument."""
        if self.example is None or name.startswith("_"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self.trace.fleeting = f"it looks for the attribute `{name}` on a tensor"
        return getattr(self.example, name)

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.detach().clone()

    def as_array(self) -> ArrayTracer:
        return ArrayTracer.of(self)

    def concrete(self, what: str, advice: str) -> Any:
        value = self.known_value()
        return super().concrete(what, advice) if value is None else value

    def known_value(self) -> Any:
        """That of a number, or of a real tensor that is no argument. Otherwise None."""
        trace = self.trace
        return trace.pin(self.node) if self.node.host else trace.torch.real.item(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if isinstance(args[0], np.generic) and ufunc.__name__ in _REFLECTED and not keywords:
            return getattr(self, _REFLECTED[ufunc.__name__])(args[0])  # np.sqrt(2) * x
        return super().__array_ufunc__(ufunc, method, *args, **keywords)

    def _special(self, method: str, *others: Any) -> Any:
        """An operator. PyTorch leaves one with a NumPy array to NumPy."""
        if others and is_numpy_array(others[0]) and hasattr(ArrayTracer, method):
            return getattr(Numeric, method.replace("__i", "__"))(self, *others)
        return self.trace.torch.call(getattr(Tensor, method), (self, *others), {})

    def __getitem__(self, index: Any) -> Any:
        return self.trace.torch.call(Tensor.__getitem__, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self.trace.torch.call(Tensor.__setitem__, (self, index, value), {})

    def __iter__(self) -> Any:
        return iter(self.unbind())


for _method in (
    *(f"__{form}{method}__" for method in ARITHMETIC for form in ("", "r", "i")),
    *(f"__{method}__" for method in (*OTHER_OPERATORS, "matmul", "rmatmul")),
):
    setattr(TensorTracer, _method, partialmethod(TensorTracer._special, _method))
