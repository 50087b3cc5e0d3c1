"""What is asked of the tensors of a call, or of `op.each`, before anything runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import memory, private, shapes
from opgen.bridges.pytorch.memory import is_plain
from opgen.runtime import binding
from opgen.runtime.function import Function

_MUTABLE = (Tensor, np.ndarray, list)
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def is_autocasting(arguments: Sequence[Any]) -> bool:
    """Whether there are tensors among them, and autocast is on for their device."""
    if not private.may_autocast():
        return False
    devices = {value.device.type for value in arguments if isinstance(value, Tensor)}
    return any(map(autocasts_on, devices - {"cpu"} or devices))  # a 0-d CPU tensor goes with any


def autocasts_on(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def check_arguments(function: Function, arguments: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with nothing that could change later in an attribute's place."""
    name, checked, first = function.name, arguments, None
    if private.jit_tracing():
        raise RuntimeError(f"{name}: torch.jit.trace cannot record it; use torch.export")
    for at, value in enumerate(arguments):
        if not isinstance(value, _MUTABLE):
            continue
        parameter = function.parameters[at]
        if parameter.node.host:
            value = _number(name, parameter.name, value) if isinstance(value, Tensor) else value
            if type(value) is not shapes.Deferred or parameter.type not in ("int", "float"):
                value = binding.given_attribute(name, parameter, getattr(value, "tensor", value))
            checked = [*checked[:at], value, *checked[at + 1 :]]
            continue
        if not isinstance(value, Tensor):
            continue
        if value.dtype not in _FLOATS:
            binding.check_dtype(name, parameter, memory.dtype_name(value), value.dtype)
        if not value.ndim and value.is_cpu:  # as in PyTorch, it goes with any device
            continue
        if first is None:
            first = at
        elif value.device != arguments[first].device:
            raise ValueError(
                f"{name}: `{function.parameters[first].name}` is on {arguments[first].device} and "
                f"`{parameter.name}` is on {value.device}; move them to one device"
            )
    return checked


def _number(op: str, name: str, tensor: Tensor) -> Any:
    """The value of a 0-d CPU tensor that stands for an attribute. Any other stays as it is."""
    plain = is_plain(tensor)
    if plain:
        memory.require_memory(op, name, tensor)
    elif private.transforming() or not (private.dispatch_modes() or torch.compiler.is_compiling()):
        return tensor
    if tensor.ndim or not tensor.is_cpu:
        return tensor
    if is_differentiated(tensor):
        raise TypeError(
            f"{op}: `{name}` is an attribute, which has no gradient; detach it, or make it an input"
        )
    return tensor.item() if plain else shapes.Deferred(tensor.detach().clone())


def all_plain(values: Sequence[Any]) -> bool:
    return not private.dispatch_modes() and all(
        is_plain(v) for v in values if isinstance(v, Tensor)
    )


def is_differentiated(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return private.forward_level() >= 0 and private.unpack_dual(tensor, 0)[1] is not None


def check_target(name: str, target: Any) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"{name}: `out` must hold tensors, not {type(target).__name__}")
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name}: `out` is an inference tensor, and inference mode is off")
    if is_plain(target):
        memory.require_memory(name, "out", target)


def check_fit(name: str, types: Sequence[Any], targets: Sequence[Any]) -> None:
    """`types` has each result's shape, dtype and device, or None where it is absent."""
    for target, wanted in zip(targets, types):
        if target is not None and _type_of(target) != wanted:
            raise ValueError(f"{name}: `out` must match its result, {wanted}: {_type_of(target)}")


def deliver(name: str, results: Sequence[Any], targets: Sequence[Any]) -> list[Any]:
    """Copies each result that has a target, once all are known to fit."""
    pairs = zip(results, targets)
    types = [None if made is None or given is None else _type_of(made) for made, given in pairs]
    check_fit(name, types, targets)
    return [made if given is None else given.copy_(made) for made, given in zip(results, targets)]


def _type_of(tensor: Tensor) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
    return tuple(tensor.shape), tensor.dtype, tensor.device
