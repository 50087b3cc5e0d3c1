"""Runs a function's kernels on the memory of tensors, unseen by autograd and the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import native, private
from opgen.ir import dtypes
from opgen.runtime.fast_path import Learn
from opgen.runtime.function import Function
from opgen.runtime.seeds import Seeds
from opgen.runtime.views import DEFAULT_STREAM, ArrayLibrary, Layout, Made, View, ghost

_UNSEEN = nullcontext()

# Whether a tensor's memory holds its values: it is not fake, wrapped, sparse, negated lazily...
is_plain: Callable[[Tensor], bool] = private.is_plain


def dtype_name(tensor: Tensor) -> str | None:
    """None for a type that kernels cannot read."""
    name = str(tensor.dtype).removeprefix("torch.")
    return name if name in dtypes.KINDS else None


def require_memory(op: str, name: str, tensor: Tensor) -> None:
    """Raises once its storage has been freed or shrunk, as sharded training does between uses."""
    if tensor.is_contiguous():
        reach = tensor.numel()
    else:
        reach = 1 + sum([(size - 1) * step for size, step in zip(tensor.shape, tensor.stride())])
    needed = (tensor.storage_offset() + reach) * tensor.itemsize
    if needed <= tensor.untyped_storage().nbytes() or not tensor.numel():
        return
    raise RuntimeError(
        f"{op}: the storage of `{name}` has been freed or shrunk: its "
        f"{tensor.untyped_storage().nbytes()} bytes do not hold shape {tuple(tensor.shape)} with "
        f"strides {tensor.stride()} at offset {tensor.storage_offset()}"
    )


def _current_stream(device: int) -> int:
    stream: int = private.current_stream(device)
    return stream or DEFAULT_STREAM


def _view(tensor: Tensor) -> View:
    """Of a plain tensor. Its own array interface names no stream, and refuses to require grad."""
    dtype, device = _numpy_dtype(tensor.dtype), tensor.get_device()
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    stream = _current_stream(device) if tensor.is_cuda else None
    layout = tuple(tensor.shape), strides, dtype
    return View(tensor, LIBRARY, tensor.data_ptr(), *layout, True, device, stream)


def _allocate(layout: Layout, device: Any) -> Tensor:
    shape, dtype, strides, _ = layout
    steps = [stride // dtype.itemsize for stride in strides]
    return torch.empty_strided(shape, steps, dtype=_torch_dtype(dtype), device=device)


def _empty(gpu: object, like: View, layout: Layout) -> Made:
    tensor = _allocate(layout, like.array.device)
    return tensor, tensor.data_ptr(), like.stream


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return dtypes.to_numpy(str(dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"tensors of {dtype} are not supported") from None


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)


LIBRARY = ArrayLibrary(_empty, serves_temporaries=True)


def _lend(tensor: Tensor) -> Any:
    """`Tensor.numpy` would forbid resizing the storage ever after, which sharding relies on."""
    return _view(tensor) if tensor.is_cuda else ghost(_view(tensor))


class _Loan:
    """The `Lender` of a call that has no route: what stands for each of its tensors."""

    def __init__(self) -> None:
        self.threads = native.threads()
        self._lent: dict[int, tuple[Any, Tensor]] = {}

    def lend(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        array = _lend(value)
        self._lent[id(array)] = array, value
        return array

    def owner(self, array: Any) -> Tensor | None:
        return self._lent.get(id(array), (None, None))[1]

    def empty(self, layout: Layout) -> Any:
        return self.lend(_allocate(layout, "cpu"))

    def take_back(self, result: Any) -> Any:
        return as_tensor(result) if (owner := self.owner(result)) is None else owner


def as_tensor(array: Any) -> Any:
    """An ndarray is copied, since a tensor that shared its memory could not be resized."""
    if type(array) is not np.ndarray:
        return array
    if dtypes.name_of(array.dtype) in dtypes.FROM_ML_DTYPES:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(_torch_dtype(array.dtype)).clone()
    return torch.from_numpy(array).clone()


def _run_in_python(function: Function, args: Sequence[Any], learn: Learn | None) -> Any:
    *arguments, out, backend, seeds = args
    for parameter, value in zip(function.parameters, arguments):
        if isinstance(value, Tensor):
            require_memory(function.name, parameter.name, value)
    loan = _Loan()

    def teach(trail: Any) -> None:
        if native.connect():
            learn(trail) if learn else function.learn(args, trail, direct=True)

    arrays, targets = list(map(loan.lend, arguments)), out and tuple(map(loan.lend, out))
    has_tensors = any(isinstance(value, Tensor) for value in (*arguments, *(out or ())))
    found = function.run(
        arrays, targets, backend, seeds, learn=teach if has_tensors else None, lender=loan
    )
    private.bump_versions([each for each in out or () if each is not None])
    return tuple(map(loan.take_back, found))


def compute(
    function: Function,
    arguments: Sequence[Any],
    backend: str | None,
    seeds: Sequence[int],
    out: tuple[Tensor | None, ...] | None = None,
    learn: Learn | None = None,
) -> list[Any]:
    """One tensor or None for each output. Every tensor given is plain.

    `learn` is given only if nothing else is left to do, for this call or for the like of it.
    """
    args = *arguments, out, backend, Seeds(seeds)
    profiling = private.profiling()
    with private.profiled(f"opgen::{function.name}") if profiling else _UNSEEN:
        learn = None if profiling else learn
        found = NotImplemented if learn else function.entry.direct(*args)
        if found is NotImplemented:
            found = _run_in_python(function, args, learn)
    return list(map(as_tensor, found if type(found) is tuple else (found,)))
