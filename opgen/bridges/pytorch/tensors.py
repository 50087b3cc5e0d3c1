"""Calls on PyTorch tensors, with autograd and the transforms of `torch.func`.

Every rule here calls another function through `apply`, so that rules compose to any depth.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import memory, operators, private, rules, shapes
from opgen.bridges.pytorch.memory import is_plain
from opgen.bridges.pytorch.operators import seed_values
from opgen.bridges.pytorch.rules import Outline, Saving
from opgen.runtime import binding, overlap
from opgen.runtime.fast_path import Learn
from opgen.runtime.function import Function
from opgen.runtime.seeds import Seeds

_SEED_LIMIT = 2**63 - 1
_MUTABLE = (Tensor, np.ndarray, list)
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})

_plan_backward = lru_cache(maxsize=1024)(rules.plan_backward)

# Seeds are a sequence of ints, or a tensor where a tracer or `vmap` has to follow them.
TorchSeeds = Any


class _Drawn(NamedTuple):
    """Takes a forward call's seeds through `Function.run`."""

    seeds: TorchSeeds


def intercept(
    function: Function,
    arguments: Sequence[Any],
    out: Any,
    backend: str | None,
    seed: Any,
    learn: Learn | None = None,
) -> list[Any]:
    """One tensor for each output, or None where that is absent.

    A call that the C dispatcher has learnt does not come here. So all that is asked on the way to
    `learn` must be in its key: see `add_tensor` and `add_situation` in native/python/key.c.
    """
    if torch.compiler.is_dynamo_compiling():  # without `to_torch`, the call is a graph break
        return _uncompiled(function, arguments, out, backend, seed, learn)  # type: ignore[no-any-return]
    given, arguments = arguments, _checked(function, arguments)
    if arguments is not given:
        return list(function.call(arguments, out, backend, seed))
    seeds = _seeds(function, arguments, seed) if function.graph.seeds else ()
    if type(seed) is _Drawn:
        learn = None
    elif seed is None and type(seeds) is list and learn:
        learn(partial(_call_with_new_seeds, function))
        return list(function.call(arguments, out, backend, Seeds(seeds)))
    if out is None:
        if function.autocast is not function and is_autocasting(arguments):
            function = function.autocast
        return apply(function, arguments, backend, seeds, learn)
    return _write(function, arguments, out, backend, seeds, learn)


_uncompiled: Any = private.disable_dynamo(intercept)


def is_autocasting(arguments: Sequence[Any]) -> bool:
    """Whether there are tensors among them, and autocast is on for their device."""
    if not private.may_autocast():
        return False
    devices = {value.device.type for value in arguments if isinstance(value, Tensor)}
    return any(map(autocasts_on, devices - {"cpu"} or devices))  # a 0-d CPU tensor goes with any


def autocasts_on(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _checked(function: Function, arguments: Sequence[Any]) -> Sequence[Any]:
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
            value = binding.given_attribute(name, parameter, value)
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
    if not is_plain(tensor):
        return tensor
    memory.require_memory(op, name, tensor)
    if tensor.ndim or not tensor.is_cpu:
        return tensor
    if _is_differentiated(tensor):
        raise TypeError(
            f"{op}: `{name}` is an attribute, which has no gradient; detach it, or make it an input"
        )
    return tensor.item()


def draw_seeds(function: Function, arguments: Sequence[Any]) -> _Drawn:
    return _Drawn(_seeds(function, arguments, None) if function.graph.seeds else ())


def _call_with_new_seeds(function: Function, *args: Any) -> Any:
    drawn = torch.randint(_SEED_LIMIT, (len(function.graph.seeds),), device="cpu")
    return function.entry.call(*args[:-1], Seeds(drawn.tolist()))


def _seeds(function: Function, arguments: Sequence[Any], seed: Any) -> TorchSeeds:
    """Without a seed, those of torch's CPU generator, which checkpointing saves and restores."""
    count = len(function.graph.seeds)
    if type(seed) is _Drawn:
        return seed.seeds
    if isinstance(seed, torch.SymInt):
        if not 0 <= seed < 2**64:  # compiled code checks this on each call
            binding.seed_value(function.name, int(seed))
        return [seed] * count
    if seed is not None:
        return function.seeds(seed)
    if function.redraws:
        return function.seeds(None, shapes.prepare(function, arguments)[1].draws)
    if private.transforming() and shapes.prepare(function, arguments)[1].draws:
        # `vmap` applies its `randomness` to this draw: it raises, shares it or batches it.
        return torch.randint(_SEED_LIMIT, (count,), device="cpu")
    with private.no_transforms():
        drawn = torch.randint(_SEED_LIMIT, (count,), device="cpu")
        return drawn.tolist() if type(drawn) is Tensor and not private.dispatch_modes() else drawn


def apply(
    function: Function,
    arguments: Sequence[Any],
    backend: str | None,
    seeds: TorchSeeds,
    learn: Learn | None = None,
) -> list[Any]:
    """Runs a checked call, and tells whatever is differentiating or batching it."""
    if private.transforming():
        return list(_Transformed.apply(function, backend, seeds, *arguments))  # type: ignore[no-untyped-call]
    tracked, plain = False, not private.dispatch_modes()
    for value in arguments:
        if isinstance(value, Tensor):
            tracked = tracked or value.requires_grad
            plain = plain and is_plain(value)
    if not plain or isinstance(seeds, Tensor):
        # What a transform has saved outlives it in wrappers that only get in the way.
        seeds, *arguments = private.unwrap_dead((seeds, *arguments))
        plain, learn = _all_plain([seeds, *arguments]), None
    # A traced graph enters forward mode without telling `forward_ad`.
    recorded = tracked and torch.is_grad_enabled()
    if recorded or private.forward_level() >= 0 or not plain:
        keeper = rules.keeper(function, arguments) if recorded and function.reduces else function
        return list(_record(function, backend, seeds, *arguments, keeper, plain))
    return memory.compute(function, arguments, backend, seed_values(seeds), None, learn)


operators.register(apply)


def _all_plain(values: Sequence[Any]) -> bool:
    return not private.dispatch_modes() and all(
        is_plain(v) for v in values if isinstance(v, Tensor)
    )


def _run(
    function: Function, arguments: Sequence[Any], backend: str | None, seeds: Any, plain: bool
) -> list[Any]:
    if plain:
        return memory.compute(function, arguments, backend, seed_values(seeds))
    return operators.dispatch(function, arguments, backend, seeds)


def _write(
    function: Function,
    arguments: Sequence[Any],
    out: Any,
    backend: str | None,
    seeds: TorchSeeds,
    learn: Learn | None,
) -> list[Any]:
    name = function.name
    targets = overlap.unpack(name, out, len(function.graph.outputs))
    given = [target for target in targets if target is not None]
    for target in given:
        check_target(name, target)
    tensors = [value for value in (*arguments, *given) if isinstance(value, Tensor)]
    if given and any(map(_is_differentiated, tensors)):
        raise RuntimeError(
            f"{name}: `out=` cannot be differentiated, but an argument requires grad; "
            "leave it out, or call under torch.no_grad()"
        )
    if len({tensor.device for tensor in (*given, *(each for each in tensors if each.ndim))}) > 1:
        raise ValueError(f"{name}: `out` must be on the device of the inputs")
    if given and not private.transforming() and _all_plain([seeds, *tensors]):
        return memory.compute(
            function, arguments, backend, seed_values(seeds), tuple(targets), learn
        )
    results = apply(function, arguments, backend, seeds)
    return deliver(name, results, targets)


def check_target(name: str, target: Any) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"{name}: `out` must hold tensors, not {type(target).__name__}")
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name}: `out` is an inference tensor, and inference mode is off")
    if is_plain(target):
        memory.require_memory(name, "out", target)


def deliver(name: str, results: Sequence[Any], targets: Sequence[Any]) -> list[Any]:
    """Copies each result that has a target, once all are known to fit."""
    for target, result in zip(targets, results):
        if target is not None and (result is None or _type_of(target) != _type_of(result)):
            wanted = None if result is None else _type_of(result)
            raise ValueError(f"{name}: `out` must match its result, {wanted}: {_type_of(target)}")
    return [made if given is None else given.copy_(made) for made, given in zip(results, targets)]


def _type_of(tensor: Tensor) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


def _is_differentiated(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return private.forward_level() >= 0 and private.unpack_dual(tensor, 0)[1] is not None


# The autograd functions take the function, the back end and the seeds, and then its arguments.
_SEEDS, _FIRST = 2, 3


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any, keeper: Any = None) -> None:
    """Saves what the gradient reads. `ctx.values` is the inputs and results, less the tensors."""
    function, values = inputs[0], [*inputs, *output]
    ctx.set_materialize_grads(False)
    ctx.first_result = first_result = len(inputs)
    needed = ctx.needs_input_grad[_FIRST:first_result]
    ctx.primals = [at for at, value in enumerate(inputs) if isinstance(value, Tensor)]
    ctx.save_for_forward(*[inputs[at] for at in ctx.primals])  # released when the call returns
    ctx.values = kept = [None if isinstance(value, Tensor) else value for value in values]
    ctx.plan = plan = _plan_backward(keeper or function, needed) if True in needed else None
    if type(plan) is not Saving:
        return
    for at in plan.outlined:
        if isinstance(values[_FIRST + at], Tensor):
            kept[_FIRST + at] = Outline.of(values[_FIRST + at])
    for at in plan.inputs:  # no version counter would tell that one of these has changed
        if isinstance(kept[_FIRST + at], np.ndarray | list):
            array = binding.host_array(function.name, function.parameters[at], kept[_FIRST + at])
            kept[_FIRST + at] = array.copy()
    ctx.shaping = {at: Outline.of(output[at]) for at in plan.shaping}
    read = [_SEEDS, *[_FIRST + at for at in plan.inputs]]
    read += [first_result + at for at in plan.outputs]
    ctx.saved = [at for at in read if isinstance(values[at], Tensor)]
    ctx.save_for_backward(*[values[at] for at in ctx.saved])


def _recalled(ctx: Any, positions: Sequence[int]) -> list[Any]:
    values: list[Any] = [value.zeros() if type(value) is Outline else value for value in ctx.values]
    for at, tensor in zip(positions, ctx.saved_tensors):
        values[at] = tensor
    return values


def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    gradients: list[Any] = [None] * len(ctx.needs_input_grad)
    plan = ctx.plan
    if plan is None or all(cotangent is None for cotangent in cotangents):
        return tuple(gradients)
    if type(plan) is not Saving:
        raise type(plan)(*plan.args)
    values = _recalled(ctx, ctx.saved)
    function, backend, seeds, *arguments = values[: ctx.first_result]
    given = list(cotangents)
    for at, outline in ctx.shaping.items():
        if given[at] is None:
            given[at] = outline.zeros()
    gradient = plan.gradient
    arguments = gradient.arguments(function, arguments, values[ctx.first_result :], given)
    found = gradient.function.run(arguments, None, backend, _Drawn(seeds))
    for at, value in zip(gradient.wiring.targets, found):
        gradients[_FIRST + at] = value
    return tuple(gradients)


def _jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
    function, backend, seeds, *arguments = _recalled(ctx, ctx.primals)[: ctx.first_result]
    derived, arguments, floats = rules.pushforward(function, arguments, tangents[_FIRST:])
    found = dict(zip(floats, apply(derived, arguments, backend, seeds))) if floats else {}
    return tuple(found.get(at) for at in range(len(function.graph.outputs)))


class Opgen(torch.autograd.Function):
    """Takes, last of all, the function's `rules.keeper` and whether the tensors are plain."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        function, backend, seeds, *arguments, keeper, plain = inputs
        results = _run(keeper, arguments, backend, seeds, plain)
        _remember(ctx, inputs[:-2], results, keeper)
        return tuple(results[: len(function.graph.outputs)])

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


# `Function.apply` first looks for transforms and dead wrappers, as `apply` has done.
_record: Any = super(torch.autograd.Function, Opgen).apply


class _Transformed(torch.autograd.Function):
    """The form that `torch.func` requires, in which PyTorch inspects a signature on each call."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Any, ...]:
        function, backend, seeds, *arguments = inputs
        return tuple(_run(function, arguments, backend, seeds, _all_plain(inputs)))

    setup_context = staticmethod(_remember)
    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *inputs: Any) -> tuple[tuple[Any, ...], int]:
        function, backend, seeds, *arguments = inputs
        # Seeds are batched by just the `vmap`s that the forward call drew under, so a gradient
        # redraws the same numbers even where more of them, such as jacrev's, surround it.
        in_axes = [axis if isinstance(v, Tensor) else None for v, axis in zip(inputs, in_dims)]
        seed_axis = in_axes[_SEEDS]
        if seed_axis is not None:
            seeds = seeds.select(seed_axis, 0)
        derived, arguments = rules.batched(
            function, arguments, in_axes[_FIRST:], info.batch_size, seed_axis is None
        )
        return tuple(apply(derived, arguments, backend, seeds)), 0
