"""Calls on PyTorch tensors, with autograd and the transforms of `torch.func`.

Every rule here calls another function through `apply`, so that rules compose to any depth.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import memory, operators, private, recipes, rules, shapes
from opgen.bridges.pytorch.memory import is_plain
from opgen.bridges.pytorch.operators import seed_values
from opgen.bridges.pytorch.recipes import Drawn, Recipe
from opgen.runtime import binding, overlap
from opgen.runtime.fast_path import Learn
from opgen.runtime.function import Function
from opgen.runtime.seeds import Seeds

_SEED_LIMIT = 2**63 - 1
_MUTABLE = (Tensor, np.ndarray, list)
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})

# Seeds are a sequence of ints, or a tensor where a tracer or `vmap` has to follow them.
TorchSeeds = Any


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
    if torch.compiler.is_dynamo_compiling():  # it has given up on the caller, and must not go on
        return _uncompiled(function, arguments, out, backend, seed, learn)  # type: ignore[no-any-return]
    given, arguments = arguments, _checked(function, arguments)
    if arguments is not given:
        return list(function.call(arguments, out, backend, seed))
    seeds = _seeds(function, arguments, seed) if function.graph.seeds else Seeds()
    if type(seed) is Drawn:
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
    if _is_differentiated(tensor):
        raise TypeError(
            f"{op}: `{name}` is an attribute, which has no gradient; detach it, or make it an input"
        )
    return tensor.item() if plain else shapes.Deferred(tensor.detach().clone())


def draw_seeds(function: Function, arguments: Sequence[Any]) -> Drawn:
    return Drawn(_seeds(function, arguments, None) if function.graph.seeds else ())


def _call_with_new_seeds(function: Function, *args: Any) -> Any:
    drawn = torch.randint(_SEED_LIMIT, (len(function.graph.seeds),), device="cpu")
    return function.entry.call(*args[:-1], Seeds(drawn.tolist()))


def _seeds(function: Function, arguments: Sequence[Any], seed: Any) -> TorchSeeds:
    """Without a seed, those of torch's CPU generator, which checkpointing saves and restores."""
    count = len(function.graph.seeds)
    if type(seed) is Drawn:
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
        transformed = recipes.named(_Transformed, function.name)
        return list(transformed.apply(function, *arguments, None, backend, seeds))
    tracked, plain = False, not private.dispatch_modes()
    for value in arguments:
        if isinstance(value, Tensor):
            tracked = tracked or value.requires_grad
            plain = plain and is_plain(value)
    if not plain or isinstance(seeds, Tensor):
        # What a transform has saved outlives it in wrappers that only get in the way.
        seeds, *arguments = private.unwrap_dead((seeds, *arguments))
        plain, learn = _all_plain([seeds, *arguments]), None
        if sharded := _sharded(arguments):
            arguments = sharded.distributed(function, arguments)
    # A traced graph enters forward mode without telling `forward_ad`.
    recording = torch.is_grad_enabled()
    recorded = tracked and recording
    if recorded or private.forward_level() >= 0 or not plain:
        keeper = rules.keeper(function, arguments) if recorded and function.reduces else function
        args = *arguments, None, backend, seeds
        needed = [recording and isinstance(v, Tensor) and v.requires_grad for v in arguments]
        recipe = Recipe(function, keeper, args, needed)
        results = list(recipes.recorder(_Recorded, function.name)((recipe, plain), *args))
        if learn and recorded and not any(isinstance(v, np.ndarray | list) for v in arguments):
            learn(recipes.detour(recipe, args))
        return results
    return memory.compute(function, arguments, backend, seed_values(seeds), None, learn)


operators.register(apply)


def _all_plain(values: Sequence[Any]) -> bool:
    return not private.dispatch_modes() and all(
        is_plain(v) for v in values if isinstance(v, Tensor)
    )


def _sharded(arguments: Sequence[Any]) -> Any:
    """The module for DTensors, if there is one among the arguments."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    found = any(isinstance(value, kind) for value in arguments)
    return found and import_module("opgen.bridges.pytorch.sharded")


def _run(
    function: Function, arguments: Sequence[Any], backend: str | None, seeds: Any, plain: bool
) -> list[Any]:
    if plain:
        return memory.compute(function, arguments, backend, seed_values(seeds))
    if sharded := _sharded(arguments):
        return list(sharded.run(function, arguments, backend, seeds))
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
    if given and (sharded := _sharded(arguments)):
        return deliver(name, sharded.run(function, arguments, backend, seeds, targets), targets)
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


def _remember(ctx: Any, recipe: Recipe, args: Sequence[Any], results: Sequence[Any]) -> None:
    """Saves for both modes. `ctx.others` is the arguments, less the tensors."""
    ctx.primals = [at for at, value in enumerate(args) if isinstance(value, Tensor)]
    ctx.save_for_forward(*[args[at] for at in ctx.primals])  # released when the call returns
    ctx.others = [None if isinstance(value, Tensor) else value for value in args]
    recipe.save(ctx, recipe.with_copies(args), tuple(results))


def _jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
    function, primals = ctx.recipe.function, dict(zip(ctx.primals, ctx.saved_tensors))
    *arguments, _, backend, seeds = (primals.get(*each) for each in enumerate(ctx.others))
    derived, arguments, floats = rules.pushforward(function, arguments, tangents[1:])
    found = dict(zip(floats, apply(derived, arguments, backend, seeds))) if floats else {}
    return tuple(found.get(at) for at in range(len(function.graph.outputs)))


class _Recorded(torch.autograd.Function):
    """Its own argument is a recipe, and whether the tensors are plain."""

    @staticmethod
    def forward(ctx: Any, own: tuple[Recipe, bool], *args: Any) -> tuple[Any, ...]:
        (recipe, plain), (*arguments, _, backend, seeds) = own, args
        results = _run(recipe.keeper, arguments, backend, seeds, plain)
        _remember(ctx, recipe, args, results)
        return tuple(results[: len(recipe.function.graph.outputs)])

    backward = staticmethod(recipes.backward)
    jvp = staticmethod(_jvp)


class _Transformed(torch.autograd.Function):
    """The form that `torch.func` requires, in which PyTorch inspects a signature on each call."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Any, ...]:
        function, *arguments, _, backend, seeds = inputs
        return tuple(_run(function, arguments, backend, seeds, _all_plain(inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        function, *args = inputs
        needed = ctx.needs_input_grad[1 : len(args) - 2]
        _remember(ctx, Recipe(function, function, args, needed), args, output)

    backward = staticmethod(recipes.backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *inputs: Any) -> tuple[tuple[Any, ...], int]:
        function, *arguments, _, backend, seeds = inputs
        # Seeds are batched by just the `vmap`s that the forward call drew under, so a gradient
        # redraws the same numbers even where more of them, such as jacrev's, surround it.
        axes = [axis if isinstance(v, Tensor) else None for v, axis in zip(inputs, in_dims)]
        _, *in_axes, _, _, seed_axis = axes
        if seed_axis is not None:
            seeds = seeds.select(seed_axis, 0)
        derived, arguments = rules.batched(
            function, arguments, in_axes, info.batch_size, seed_axis is None
        )
        return tuple(apply(derived, arguments, backend, seeds)), 0
