"""Slower routes through public interfaces, for the names in private.py that a PyTorch may lack."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.is_nested or tensor.is_neg():
        return False
    try:  # a wrapper or a lazy zero has no memory, or has it at address 0
        return bool(tensor.data_ptr() or not tensor.untyped_storage().nbytes())
    except RuntimeError:
        return False


class _Probe(torch.autograd.Function):
    """`torch.func` refuses a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def transforming() -> bool:
    try:
        _Probe.apply()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return True
    return False


def dispatch_modes() -> bool:
    """Finds those that trace or fake a call. Any other misses it, and the result is the same."""
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(tracing and tracing.get_proxy_mode()) or type(torch.empty(0)) is not Tensor


def forward_level() -> int:
    """There may be one, so every call is recorded."""
    return 0


def profiling() -> bool:
    """Nothing public tells, so the profiler sees only the calls that autograd records."""
    return False


def unpack_dual(tensor: Tensor, level: int) -> Any:
    return forward_ad.unpack_dual(tensor, level=level)  # type: ignore[no-untyped-call]


def may_autocast() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def current_stream(device: int) -> int:
    stream: int = torch.cuda.current_stream(device).cuda_stream
    return stream


def no_transforms() -> AbstractContextManager[None]:
    if transforming():
        raise RuntimeError(
            f"this call needs a private interface under torch.func, which torch {torch.__version__}"
            " lacks; upgrade opgen, or use a version of torch that it is tested with"
        )
    return nullcontext()


def saving_hooks(even_if_tracing: bool) -> tuple[Any, ...]:
    """There may be some, and nothing is known of them."""
    return None, None


def unwrap_dead(values: Sequence[Any]) -> list[Any]:
    """Any operator of PyTorch's gives a result without the wrappers of finished transforms."""
    return [
        v.view_as(v) if isinstance(v, Tensor) and torch.func.debug_unwrap(v) is not v else v
        for v in values
    ]
