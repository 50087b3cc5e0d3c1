"""Calls as operators of PyTorch's dispatcher, which is how tracers and tensor subclasses see them.

Any function gets one when it is first traced, a gradient of any order too, so none is opaque to
autograd. An operator's name is a digest of all that it does: a redefined op cannot be mistaken for
the old one, in this process or in Inductor's cache.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import memory, private, shapes
from opgen.runtime import binding
from opgen.runtime.function import Function

# `tensors.apply`, which takes a function, its arguments, a back end and seeds.
Apply = Callable[[Function, Sequence[Any], str | None, Any], list[Any]]

LIBRARY: Any = torch.library.Library("opgen", "FRAGMENT")  # type: ignore[no-untyped-call]

# Never dropped: compiled code finds its operators by name.
_operators: dict[str, Any] = {}


def operator_name(name: str, suffix: str) -> str:
    return f"{re.sub('[^A-Za-z0-9_]', '_', name)}_{suffix}"


def seed_values(seeds: Sequence[int] | Tensor) -> Sequence[int]:
    """A tensor holds each seed's bits as an int64."""
    return [seed % 2**64 for seed in seeds.tolist()] if isinstance(seeds, Tensor) else seeds


def _seed_tensor(seeds: Sequence[Any] | Tensor) -> Tensor:
    if isinstance(seeds, Tensor):
        return seeds
    halves = [half for seed in seeds for half in (seed // 2**32, seed % 2**32)]
    joined: Tensor = torch.ops.opgen.join_seeds(halves)
    return joined


def _join_seeds(halves: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(halves, ">u4").view(">i8").astype(np.int64))


# Seeds cross into a graph in halves, since its ints are int64. Being opaque, this operator makes
# compiled code cut them up in Python.
LIBRARY.define("join_seeds(SymInt[] halves) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
LIBRARY.impl("join_seeds", _join_seeds, "CompositeExplicitAutograd")
torch.library.register_fake(
    "opgen::join_seeds",
    lambda halves: torch.empty(len(halves) // 2, dtype=torch.int64, device="cpu"),
    lib=LIBRARY,
)


def _normalised(function: Function, parameter: binding.Parameter, value: Any) -> Any:
    """A tensor, a symbolic int, or a plain Python value."""
    if isinstance(value, torch.SymFloat):  # operators cannot take one
        value = float(value)
    elif isinstance(value, torch.SymBool):
        value = bool(value)
    if isinstance(value, Tensor) and (value.is_nested or value.layout is not torch.strided):
        kind = "nested" if value.is_nested else str(value.layout).removeprefix("torch.")
        raise TypeError(f"{function.name}: `{parameter.name}` must be a dense tensor, not {kind}")
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, torch.SymInt) and parameter.type in ("array", "int", "float"):
        return value
    if parameter.node.host:
        return binding.given_attribute(function.name, parameter, value)
    if binding.is_python_number(value):
        return binding.scalar_value(function.name, parameter, value)
    return memory.as_tensor(np.array(binding.host_array(function.name, parameter, value)))


def _schema_type(value: Any) -> str | None:
    """None for a value that is built into the operator."""
    if isinstance(value, Tensor):
        return "Tensor"
    if isinstance(value, torch.SymInt) or (type(value) is int and value < 2**63):
        return "SymInt"
    return "float" if type(value) is float else None


def _laid_out(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """A copy is rare: kernels lay results out like their inputs, as `order` expects."""
    if order is None:
        return tensor.contiguous()
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(axis) for axis in range(len(order))])


class _Operator:
    """One function with some arguments fixed. It takes the others, and then any seeds."""

    def __init__(
        self,
        function: Function,
        fixed: Sequence[Any],
        passed: dict[int, str],
        orders: Sequence[tuple[int, ...]],
        backend: str | None,
        apply: Apply,
    ) -> None:
        self._function, self._fixed, self._passed = function, fixed, passed
        self._orders = [None if list(order) == sorted(order) else order for order in orders]
        self._backend, self._apply = backend, apply

    def register(self, name: str) -> Any:
        parameters = [f"{kind} arg{at}" for at, kind in self._passed.items()]
        parameters += ["Tensor seeds"] * bool(self._function.graph.seeds)
        results = ", ".join(["Tensor"] * len(self._orders))
        LIBRARY.define(
            f"{name}({', '.join(parameters)}) -> ({results})", tags=[torch.Tag.pt2_compliant_tag]
        )
        for key in ("CPU", "CUDA"):
            LIBRARY.impl(name, self._compute, key)
        for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
            LIBRARY.impl(name, self._differentiate, key)
        torch.library.register_fake(f"opgen::{name}", self._describe, lib=LIBRARY)
        return getattr(torch.ops.opgen, name).default

    def _unpack(self, given: Sequence[Any]) -> tuple[list[Any], Any]:
        arguments = list(self._fixed)
        for at, value in zip(self._passed, given):
            arguments[at] = value
        return arguments, given[-1] if self._function.graph.seeds else ()

    def _pack(self, results: Sequence[Tensor | None]) -> Any:
        present = [result for result in results if result is not None]
        laid = tuple(map(_laid_out, present, self._orders))
        return laid[0] if len(laid) == 1 else laid

    def _compute(self, *given: Any) -> Any:
        arguments, seeds = self._unpack(given)
        return self._pack(
            memory.compute(self._function, arguments, self._backend, seed_values(seeds))
        )

    def _differentiate(self, *given: Any) -> Any:
        """A captured graph can be differentiated like the code that it came from."""
        arguments, seeds = self._unpack(given)
        return self._pack(self._apply(self._function, arguments, self._backend, seeds))

    def _describe(self, *given: Any) -> Any:
        arguments, _ = self._unpack(given)
        devices = (v.device for v in arguments if isinstance(v, Tensor) and not v.is_cpu)
        device = next(devices, "cpu")
        types = filter(None, shapes.result_types(self._function, arguments))
        results = tuple(
            torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype, device=device)
            for (shape, dtype), order in zip(types, self._orders)
        )
        return results[0] if len(results) == 1 else results


def _digest(function: Function, details: object) -> str:
    graph = function.graph
    nodes = [*graph.parameters, *graph.seeds, *(check.condition for check in graph.checks)]
    nodes += [node for output in graph.outputs for node in (output.value, output.present)]
    text = ascii((len(graph.parameters), len(graph.outputs), details)).encode()
    return blake2b(text + b"".join(node.digest for node in nodes), digest_size=8).hexdigest()


def _refuse_closed_over(function: Function, arguments: Sequence[Any]) -> None:
    """A real tensor among fake ones would be neither differentiated nor seen to change."""
    mode = private.detect_fake_mode(arguments)
    if mode is None or mode.allow_non_fake_inputs:
        return
    for parameter, value in zip(function.parameters, arguments):
        if isinstance(value, Tensor) and memory.is_plain(value):
            raise TypeError(
                f"{function.name}: torch.compile cannot see the tensor `{parameter.name}`, which "
                "the function closes over; pass it as an argument"
            )


def dispatch(
    function: Function, arguments: Sequence[Any], backend: str | None, seeds: Any, apply: Apply
) -> list[Any]:
    """Runs a call as an operator, below autograd. One tensor or None for each output."""
    _refuse_closed_over(function, arguments)
    arguments = [_normalised(function, *pair) for pair in zip(function.parameters, arguments)]
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    types = shapes.result_types(function, arguments)
    if not any(types):
        return [None] * len(types)
    orders = [shapes.axis_order(found[0], tensors) for found in types if found]
    kinds = list(map(_schema_type, arguments))
    passed = {at: kind for at, kind in enumerate(kinds) if kind}
    fixed = [None if kind else value for value, kind in zip(arguments, kinds)]
    name = operator_name(function.name, _digest(function, (fixed, passed, orders, backend)))
    if name not in _operators:
        _operators[name] = _Operator(function, fixed, passed, orders, backend, apply).register(name)
    given = [arguments[at] for at in passed]
    if function.graph.seeds:
        given.append(_seed_tensor(seeds))
    with private.below_autograd():
        made = _operators[name](*given)
    results = iter([made] if len(orders) == 1 else made)
    return [found and next(results) for found in types]
