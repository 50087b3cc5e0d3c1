"""Runs a function's kernels on the memory of tensors, unseen by autograd and the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from opgen.bridges.pytorch import private
from opgen.ir import dtypes
from opgen.runtime.function import Function
from opgen.runtime.seeds import Seeds
from opgen.runtime.views import DEFAULT_STREAM, ArrayLibrary, Layout, Made, View, ghost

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


def _empty(gpu: object, like: View, layout: Layout) -> Made:
    shape, dtype, strides, _ = layout
    steps = [stride // dtype.itemsize for stride in strides]
    tensor = torch.empty_strided(shape, steps, dtype=_torch_dtype(dtype), device=like.array.device)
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


class _Exporter:
    """Lends NumPy a tensor's memory.

    `Tensor.numpy` would forbid resizing that storage ever after, which sharded training relies on,
    and `Tensor.__dlpack__` costs more than a small kernel.
    """

    __slots__ = ("tensor",)
    tensor: Tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self.tensor)


def _readable(tensor: Tensor) -> Any:
    if tensor.is_cuda:
        return _view(tensor)
    exporter: Any = _Exporter()
    if tensor.dtype is torch.bfloat16:
        exporter.tensor = tensor.view(torch.int16)
        return np.from_dlpack(exporter).view(dtypes.to_numpy("bfloat16"))
    exporter.tensor = tensor
    return np.from_dlpack(exporter)


def _writable(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return _view(tensor) if tensor.is_cuda else ghost(_view(tensor))


def as_tensor(array: Any) -> Any:
    if type(array) is not np.ndarray:
        return array
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _run(
    function: Function,
    arguments: Sequence[Any],
    out: Any,
    backend: str | None,
    seeds: Sequence[int],
) -> Sequence[Any]:
    arrays = list(arguments)
    for at, value in enumerate(arguments):
        if isinstance(value, Tensor):
            require_memory(function.name, function.parameters[at].name, value)
            arrays[at] = _readable(value)
    return function.call(arrays, out, backend, Seeds(seeds))


def compute(
    function: Function, arguments: Sequence[Any], backend: str | None, seeds: Sequence[int]
) -> list[Any]:
    """One tensor or None for each output. Every tensor given is plain."""
    return list(map(as_tensor, _run(function, arguments, None, backend, seeds)))


def compute_into(
    function: Function,
    arguments: Sequence[Any],
    targets: Sequence[Tensor | None],
    backend: str | None,
    seeds: Sequence[int],
) -> list[Any]:
    """`compute`, with a tensor or None to write each output to."""
    found = _run(function, arguments, tuple(map(_writable, targets)), backend, seeds)
    torch.autograd.graph.increment_version([each for each in targets if each is not None])
    return [as_tensor(made) if given is None else given for made, given in zip(found, targets)]
