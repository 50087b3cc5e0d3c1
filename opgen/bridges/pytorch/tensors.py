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

from opgen.bridges.pytorch import checks, memory, operators, private, recipes, rules, shapes
from opgen.bridges.pytorch.memory import is_plain
from opgen.bridges.pytorch.operators import seed_values
from opgen.bridges.pytorch.recipes import Drawn, Recipe
from opgen.ir.indexing import Scatter
from opgen.runtime import binding, overlap
from opgen.runtime.fast_path import Learn
from opgen.runtime.function import Function
from opgen.runtime.seeds import Seeds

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
    given, arguments = arguments, checks.check_arguments(function, arguments)
    if arguments is not given:
        return list(function.call(arguments, out, backend, seed))
    seeds = _seeds(function, arguments, seed) if function.graph.seeds else Seeds()
    if type(seed) is Drawn:
        learn = None
    elif seed is None and type(seeds) is list and learn:
        learn(partial(_call_with_new_seeds, function))
        return list(function.call(arguments, out, backend, Seeds(seeds)))
    if out is None:
        if function.autocast is not function and checks.is_autocasting(arguments):
            function = function.autocast
        return apply(function, arguments, backend, seeds, learn)
    return write(function, arguments, backend, seeds, out, learn)


_uncompiled: Any = private.disable_dynamo(intercept)


def draw_seeds(function: Function, arguments: Sequence[Any]) -> Drawn:
    return Drawn(_seeds(function, arguments, None) if function.graph.seeds else ())


def new_seeds(*shape: int) -> Tensor:
    return torch.randint(2**63 - 1, shape, device="cpu")


def _call_with_new_seeds(function: Function, *args: Any) -> Any:
    drawn = new_seeds(len(function.graph.seeds))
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
        return new_seeds(count)
    with private.no_transforms():
        drawn = new_seeds(count)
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
        plain, learn = checks.all_plain([seeds, *arguments]), None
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


def write(
    function: Function,
    arguments: Sequence[Any],
    backend: str | None,
    seeds: TorchSeeds,
    out: Any,
    learn: Learn | None = None,
) -> list[Any]:
    """Runs a checked call that has `out=`."""
    name = function.name
    targets = overlap.unpack(name, out, len(function.graph.outputs))
    given = [target for target in targets if target is not None]
    for target in given:
        checks.check_target(name, target)
    tensors = [value for value in (*arguments, *given) if isinstance(value, Tensor)]
    if given and any(map(checks.is_differentiated, tensors)):
        raise RuntimeError(
            f"{name}: `out=` cannot be differentiated, but an argument requires grad; "
            "leave it out, or call under torch.no_grad()"
        )
    if len({tensor.device for tensor in (*given, *(each for each in tensors if each.ndim))}) > 1:
        raise ValueError(f"{name}: `out` must be on the device of the inputs")
    if given and not private.transforming() and checks.all_plain([seeds, *tensors]):
        return memory.compute(
            function, arguments, backend, seed_values(seeds), tuple(targets), learn
        )
    if given and (sharded := _sharded(arguments)):
        results = sharded.run(function, arguments, backend, seeds, targets)
    elif given and _writes_in_place(function, tensors, given):
        return operators.dispatch(function, arguments, backend, seeds, targets)
    else:
        results = apply(function, arguments, backend, seeds)
    return checks.deliver(name, results, targets)


def _writes_in_place(function: Function, tensors: Sequence[Tensor], out: Sequence[Tensor]) -> bool:
    """Whether a tracer should see `out` written by the call: a scatter touches only part of it."""
    # Transforms and other libraries' subclasses know `copy_`, but no operator of ours that writes.
    if private.transforming() or any(hasattr(each, "__tensor_flatten__") for each in tensors):
        return False
    # Inductor may hand such an operator a view at offset 0, where the true offset is a symbol.
    if any(isinstance(each.storage_offset(), torch.SymInt) for each in out):
        return False
    return any(node.op == Scatter.name for node in function.program.nodes)


operators.register(apply, write)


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
        return tuple(_run(function, arguments, backend, seeds, checks.all_plain(inputs)))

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
