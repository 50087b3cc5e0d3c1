"""Calls as operators of PyTorch's dispatcher, which is how tracers and tensor subclasses see them.

One operator serves every function, a gradient of any order too. Its first argument is the function
as text, so a captured graph, and any cache that goes by that graph, holds all that it does.
Exported programs store these operators' names, their schemas and both of their texts.

A second operator writes `out=` in place, for calls that touch only a part of it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import checks, memory, private, shapes
from opgen.bridges.pytorch.shapes import Deferred
from opgen.ir.serial import require
from opgen.runtime import backends, binding, stored
from opgen.runtime.function import Function

# `tensors.apply`, which takes a function, its arguments, a back end and seeds.
Apply = Callable[[Function, Sequence[Any], str | None, Any], list[Any]]
# `tensors.write`, which also takes a tensor or None for each output.
Write = Callable[[Function, Sequence[Any], str | None, Any, tuple[Any, ...]], list[Any]]

LIBRARY: Any = torch.library.Library("opgen", "FRAGMENT")  # type: ignore[no-untyped-call]

_OPERANDS = "str function, str wiring, Tensor[] tensors, SymInt[] ints"
# Where the wiring says that an argument is: in `tensors`, in `ints`, or in the wiring itself.
_TENSOR, _DEFERRED, _INT, _FIXED = "tensor", "number in tensor", "int", "fixed"


def seed_values(seeds: Sequence[int] | Tensor) -> Sequence[int]:
    """A tensor holds each seed's bits as an int64."""
    return [seed % 2**64 for seed in seeds.tolist()] if isinstance(seeds, Tensor) else seeds


def _normalised(function: Function, parameter: binding.Parameter, value: Any) -> Any:
    """A tensor, a symbolic or deferred number, or a plain Python value."""
    if isinstance(value, torch.SymBool):
        value = bool(value)
    if isinstance(value, Tensor) and (value.is_nested or value.layout is not torch.strided):
        kind = "nested" if value.is_nested else str(value.layout).removeprefix("torch.")
        raise TypeError(f"{function.name}: `{parameter.name}` must be a dense tensor, not {kind}")
    if value is None or isinstance(value, Tensor | Deferred):
        return value
    if isinstance(value, torch.SymInt | torch.SymFloat):
        if parameter.type in ("array", "int", "float"):
            return value
        value = int(value) if isinstance(value, torch.SymInt) else float(value)
    if parameter.node.host:
        return binding.given_attribute(function.name, parameter, value)
    if binding.is_python_number(value):
        return binding.scalar_value(function.name, parameter, value)
    return memory.as_tensor(np.array(binding.host_array(function.name, parameter, value)))


def _laid_out(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """A copy is rare: `order` is the one that the kernels chose for the example's strides."""
    if order is None:
        return tensor.contiguous()
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(axis) for axis in range(len(order))])


def _device(arguments: Sequence[Any]) -> torch.device:
    devices = (v.device for v in arguments if isinstance(v, Tensor) and not v.is_cpu)
    return next(devices, torch.device("cpu"))


class _Site:
    """What an operator's two texts say. Seeds follow the arguments: a tensor, or two ints each."""

    def __init__(self, function: str, wiring: str) -> None:
        self.function = stored.function_of(function)
        self._seeds = len(self.function.graph.seeds)
        with stored.reading(wiring) as data:
            places, self._fixed = zip(*data["arguments"], strict=True)
            self.orders = [None if o == sorted(o) else tuple(o) for o in data["orders"]]
            self._backend, self._written = data["backend"], list(data.get("written", ()))
            backends.check_name(self.function.name, self._backend)
            known = {_TENSOR, _DEFERRED, _INT, _FIXED}.issuperset(places)
            require(known and len(places) == len(self.function.parameters), "its wiring is amiss")
        self._tensors, self._deferred, self._ints = (
            [at for at, place in enumerate(places) if place in wanted]
            for wanted in ((_TENSOR, _DEFERRED), (_DEFERRED,), (_INT,))
        )

    def _unpack(self, tensors: Sequence[Tensor], ints: Sequence[Any]) -> tuple[list[Any], Any]:
        arguments, ints = list(self._fixed), ints or ()  # AOTInductor gives None for []
        for at, tensor in zip(self._tensors, tensors):
            arguments[at] = tensor
        for at, number in zip(self._ints, ints):
            arguments[at] = number
        for at in self._deferred:
            real = memory.is_plain(arguments[at]) and not private.dispatch_modes()
            arguments[at] = arguments[at].item() if real else Deferred(arguments[at])
        extra = len(tensors) - len(self._tensors), len(ints) - len(self._ints)
        if extra == (0, 2 * self._seeds):
            halves = range(len(self._ints), len(ints), 2)
            return arguments, [ints[at] * 2**32 + ints[at + 1] for at in halves] if halves else ()
        if extra == (1, 0) and tensors[-1].shape == (self._seeds,):
            return arguments, tensors[-1]
        raise ValueError(f"{self.function.name}: its operator is given the wrong operands")

    def describe(self, tensors: Sequence[Tensor], ints: Sequence[Any]) -> list[Tensor]:
        arguments, _ = self._unpack(tensors, ints)
        device, types = _device(arguments), shapes.result_types(self.function, arguments)
        return [
            torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype, device=device)
            for (shape, dtype), order in zip(filter(None, types), self.orders, strict=True)
        ]

    def run(self, apply: Apply, tensors: Sequence[Tensor], ints: Sequence[Any]) -> list[Tensor]:
        arguments, seeds = self._unpack(tensors, ints)
        results = apply(self.function, arguments, self._backend, seeds)
        present = [result for result in results if result is not None]
        if len(present) != len(self.orders):
            raise ValueError(f"{self.function.name}: its operator expects other results")
        return list(map(_laid_out, present, self.orders))

    def write(
        self, write: Write, tensors: Sequence[Tensor], ints: Sequence[Any], out: Sequence[Tensor]
    ) -> None:
        arguments, seeds = self._unpack(tensors, ints)
        targets = dict(zip(self._written, out, strict=True))
        given = tuple(map(targets.get, range(len(self.function.graph.outputs))))
        write(self.function, arguments, self._backend, seeds, given)


_site = lru_cache(maxsize=4096)(_Site)


def _run(apply: Apply, function: str, wiring: str, tensors: Any, ints: Any) -> list[Tensor]:
    return _site(function, wiring).run(apply, tensors, ints)


def _write(write: Write, function: str, wiring: str, tensors: Any, ints: Any, out: Any) -> None:
    _site(function, wiring).write(write, tensors, ints, out)


def _describe(function: str, wiring: str, tensors: Any, ints: Any) -> list[Tensor]:
    return _site(function, wiring).describe(tensors, ints)


def _compute(
    function: Function, arguments: Sequence[Any], backend: str | None, seeds: Any, out: Any = None
) -> Any:
    return memory.compute(function, arguments, backend, seed_values(seeds), out)


@cache
def _without_lists(takes: int, gives: int) -> Any:
    name, operands = f"call_{takes}_{gives}", "".join(f", Tensor t{at}" for at in range(takes))
    LIBRARY.define(
        f"{name}(str f, str w, int[] ints{operands}) -> ({', '.join(['Tensor'] * gives)})"
    )

    def body(function: str, wiring: str, ints: list[int], *tensors: Tensor) -> Any:
        results = torch.ops.opgen.call(function, wiring, tensors, ints)
        return results[0] if gives == 1 else tuple(results)

    LIBRARY.impl(name, body, "CompositeImplicitAutograd")
    return getattr(torch.ops.opgen, name)


def _looped(function: str, wiring: str, tensors: list[Tensor], ints: list[int]) -> list[Tensor]:
    """The older vmap, of `is_grads_batched`, loops only over operators without tensor lists."""
    count = len(_site(function, wiring).orders)
    results = _without_lists(len(tensors), count)(function, wiring, ints, *tensors)
    return [results] if count == 1 else list(results)


def register(apply: Apply, write: Write) -> None:
    """Through `apply`, a captured graph can be differentiated like the code that it came from."""
    # A CUDA graph would replay the seeds, and any other number that the host reads from a tensor.
    for suffix, unsafe in (("", []), ("_uncaptured", [torch.Tag.cudagraph_unsafe])):
        call, into, tags = f"call{suffix}", f"write{suffix}", [torch.Tag.pt2_compliant_tag, *unsafe]
        LIBRARY.define(f"{call}({_OPERANDS}) -> Tensor[]", tags=tags)
        LIBRARY.define(f"{into}({_OPERANDS}, Tensor(a!)[] out) -> ()", tags=tags)
        for key in ("CPU", "CUDA"):
            LIBRARY.impl(call, partial(_run, _compute), key)
            LIBRARY.impl(into, partial(_write, _compute), key)
        for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
            LIBRARY.impl(call, partial(_run, apply), key)
            LIBRARY.impl(into, partial(_write, write), key)
        LIBRARY.impl(call, _looped, "Batched")
        torch.library.register_fake(f"opgen::{call}", _describe, lib=LIBRARY)
        torch.library.register_fake(f"opgen::{into}", lambda *_: None, lib=LIBRARY)


def composite(name: str, body: Callable[..., Any]) -> Any:
    """An operator that only runs `body`, so that a tracer records the ones above."""
    LIBRARY.define(f"{name}(...) -> ...", tags=[torch.Tag.pt2_compliant_tag])
    # PyTorch never drops what is registered with it, and `body` may hold a whole model.
    LIBRARY.impl(name, weakref.proxy(body), "CompositeImplicitAutograd")
    packet = getattr(torch.ops.opgen, name)
    # No schema can say "a tensor or a number", hold a 64-bit seed or describe a fused function's
    # results, so calls go to the body without being boxed for the dispatcher.
    private.bypass_dispatcher(packet, body)
    return packet.default


def dispatch(
    function: Function,
    arguments: Sequence[Any],
    backend: str | None,
    seeds: Any,
    out: Sequence[Any] = (),
) -> list[Any]:
    """Runs a call as an operator, below autograd. One tensor or None for each output."""
    backends.check_name(function.name, backend)
    arguments = [_normalised(function, *pair) for pair in zip(function.parameters, arguments)]
    types = shapes.result_types(function, arguments)
    device = _device(arguments)
    checks.check_fit(function.name, [t and (tuple(t[0]), t[1], device) for t in types], out)
    if not any(types):
        return [None] * len(types)
    arrays = [value for value in arguments if isinstance(value, Tensor)]
    places, tensors, ints = list[tuple[str, Any]](), [], []
    for value in arguments:
        if isinstance(value, torch.SymFloat):
            # No operator may take one. PyTorch finds this product, and uses the float's own tensor.
            value = Deferred(torch.ones((), dtype=torch.float64, device="cpu") * cast(float, value))
        if isinstance(value, Tensor | Deferred):
            places.append((_TENSOR if isinstance(value, Tensor) else _DEFERRED, None))
            tensors.append(value if isinstance(value, Tensor) else value.tensor)
        elif isinstance(value, torch.SymInt):
            places.append((_INT, None))
            ints.append(value)
        else:
            places.append((_FIXED, value))
    if isinstance(seeds, Tensor):
        tensors.append(seeds)
    else:  # in halves, since a graph's ints are int64
        ints += [half for seed in seeds for half in (seed // 2**32, seed % 2**32)]
    orders = shapes.axis_orders(function, arguments)
    data = {"arguments": places, "orders": [*orders.values()], "backend": backend}
    wiring = stored.packed("wiring", data | {"written": [*orders]} if out else data)
    on_host = sum(each.is_cpu for each in tensors)
    unsafe = function.graph.seeds or len(tensors) > len(arrays) or 0 < on_host < len(tensors)
    name = ("write" if out else "call") + ("_uncaptured" if unsafe else "")
    operator = partial(getattr(torch.ops.opgen, name).default, stored.text_of(function), wiring)
    with private.below_autograd():
        if not out:
            results = iter(operator(tensors, ints))
            return [found and next(results) for found in types]
        # PyTorch cannot trace an operator that both writes tensors and returns a list of them.
        made = [
            torch.empty_permuted(found[0], orders[at], dtype=found[1], device=device)
            if found and given is None
            else given
            for at, (found, given) in enumerate(zip(types, out))
        ]
        operator(tensors, ints, [each for each in made if each is not None])
    private.bump_versions([each for each in out if each is not None])
    return made
