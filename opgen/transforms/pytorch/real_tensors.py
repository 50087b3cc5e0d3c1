"""The real tensors that a traced function closes over or makes, and its calls on them alone.

Such a call always runs, since Python may want to read the result. It is also replayed on tracers,
so that the graph can compute the result from the tensors of later calls. Where that fails, the
trace holds for this call only.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import private
from opgen.bridges.pytorch.memory import is_plain
from opgen.transforms.pytorch.arguments import leaves
from opgen.transforms.pytorch.tensors import TensorTracer
from opgen.transforms.tracer import Recorder, Storage

_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_SETTINGS = (bool, int, float, str, type(None), type(...), *_OF_TORCH)


@cache
def _draws(name: str) -> bool | None:
    """Whether PyTorch's function of this name is random. None if it is no operator."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if not isinstance(packet, private.OperatorPacket):
        return None
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, each).tags for each in packet)


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a call may change its tensors, or lends their memory to code that may."""
    if name.startswith("__"):
        return name.startswith(("__i", "__set", "__array", "__dlpack")) and name not in (
            "__invert__",
            "__int__",
            "__index__",
        )
    lends = name in ("numpy", "untyped_storage", "data_ptr")
    return (
        lends or name.endswith("_") or kwargs.get("out") is not None or bool(kwargs.get("inplace"))
    )


def _storage(tensor: Tensor) -> int:
    """The same for tensors that share their memory."""
    with private.no_torch_function():
        if is_plain(tensor):
            return int(private.storage_identity(tensor.untyped_storage()))
        base = private.base_of(tensor)
        return id(tensor if base is None else base)


class RealTensors:
    """The tables hold each tensor as well, so that no other can take its `id`."""

    def __init__(self, trace: Recorder, replay: Callable[..., Any]) -> None:
        self._trace, self._replay = trace, replay
        self._stand_ins: dict[int, tuple[Tensor, TensorTracer]] = {}
        self._constants: dict[int, Tensor] = {}  # made from numbers alone
        self._memories: dict[int, Storage] = {}

    def written(self, value: object) -> bool:
        """Whether a traced value was written into it, so that its real elements are out of date."""
        if not self._memories or not isinstance(value, Tensor):
            return False
        known = self._stand_ins.get(id(value))
        memory = known[1].memory if known else self._memories.get(_storage(value))
        return bool(memory and memory.writes)

    def stand_in(self, tensor: Tensor) -> TensorTracer:
        known = self._stand_ins.get(id(tensor))
        if not known or (known[1].level.closed and not known[1].memory.writes):
            trace = self._trace
            with private.no_torch_function():
                node = trace.capture(tensor, constant=id(tensor) in self._constants)
                tracer = TensorTracer(node, trace.level, tensor.device)
                made_here = id(tensor) in self._constants
                tracer.memory = self._memories.setdefault(_storage(tensor), Storage(not made_here))
            tracer.example = tensor
            self._stand_ins[id(tensor)] = tensor, tracer
        return self._stand_ins[id(tensor)][1]

    def item(self, tracer: TensorTracer) -> Any:
        """The element of the real tensor that it stands for, if there is one."""
        for tensor, each in self._stand_ins.values():
            if each is tracer and not tracer.memory.writes:
                self._trace.unwatched = self._trace.unwatched or "it reads a tensor's element"
                with private.no_torch_function():
                    return tensor.item()
        return None

    def run(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given, writes = leaves((args, kwargs)), _writes(name, kwargs)
        tensors = [each for each in given if isinstance(each, Tensor)]
        with private.no_subclass_function():
            if writes:
                self._preserve(tensors)
        result = function(*args, **kwargs)
        made = [each for each in leaves(result) if isinstance(each, Tensor)]
        if not tensors and not made:
            return result
        settled = all(isinstance(each, _SETTINGS) or id(each) in self._constants for each in given)
        with private.no_torch_function():
            fixed = all(is_plain(each) and not each.requires_grad for each in made)
        if settled and fixed and not writes and _draws(name) is False:
            self._constants |= {id(each): each for each in made}
            return result
        plain = all(isinstance(each, (Tensor, np.number, *_SETTINGS)) for each in given)
        replays = made and tensors and plain and not writes
        traced = self._replay(name, function, args, kwargs) if replays else None
        if all(isinstance(each, TensorTracer) for each in leaves(traced)):
            for tensor, tracer in zip(made, leaves(traced)):
                self._stand_ins.setdefault(id(tensor), (tensor, tracer))
        else:
            trace, reason = self._trace, f"it calls `{name.strip('_')}` on real tensors"
            trace.unwatched = trace.unwatched or reason
            trace.fleeting = reason if made and _draws(name) else trace.fleeting
            self._forget(lambda _, tracer: tracer.example is None and not tracer.memory.writes)
        return result

    def _preserve(self, targets: list[Tensor]) -> None:
        """The graph runs later, so what it has read of these must be copied before they change."""
        bases = {_storage(each) for each in targets}
        for tensor, tracer in self._stand_ins.values():
            if tracer.example is tensor and _storage(tensor) in bases:
                self._trace.release(tensor, tensor.clone())
        self._forget(lambda tensor, _: _storage(tensor) in bases)

    def _forget(self, outdated: Callable[[Tensor, TensorTracer], bool]) -> None:
        self._stand_ins = {
            key: pair for key, pair in self._stand_ins.items() if not outdated(*pair)
        }
