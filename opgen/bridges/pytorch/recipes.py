"""What autograd saves of a call, and how its backward calls the gradient with that.

All of it is worked out once for calls that are alike, which then cost a few lines of Python.
An autograd function takes one argument of its own, and then `args`: those of a public call.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opgen.bridges.pytorch import private, rules
from opgen.bridges.pytorch.rules import Outline, Saving
from opgen.ir.node import Kind
from opgen.runtime import binding
from opgen.runtime.function import Function, Gradient

_Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]

_plan_backward = lru_cache(maxsize=1024)(rules.plan_backward)
_EXACT_HOOKS = "torch.utils.checkpoint", "torch.autograd.graph"


class Drawn(NamedTuple):
    """Takes a forward call's seeds through `Function.run`: ints, symbols or a tensor."""

    seeds: Any


def _picker(places: Sequence[int]) -> _Picker:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _watch(saved: Sequence[Tensor]) -> list[Callable[[], Any]]:
    """Weak references to the tensors' memory, if a hook may store them with fewer bits.

    Statistics do not fit an input that has been rounded since, and an exponential magnifies the
    difference. PyTorch's own hooks, which checkpoint and offload, lose nothing.
    """
    hooks = private.saving_hooks(False)
    if not hooks or all(str(getattr(each, "__module__", "")) in _EXACT_HOOKS for each in hooks):
        return []
    return [
        weakref.ref(each.untyped_storage()) if private.is_plain(each) else lambda: None
        for each in saved
    ]


def _unchanged(watched: Sequence[Callable[[], Any]], saved: Sequence[Tensor]) -> bool:
    return all(
        private.is_plain(tensor) and memory() is tensor.untyped_storage()
        for memory, tensor in zip(watched, saved)
    )


class Recipe:
    """`keeper` runs in the place of `function`. `needed` tells which arguments get a gradient."""

    def __init__(
        self, function: Function, keeper: Function, args: Sequence[Any], needed: Sequence[bool]
    ) -> None:
        self.function, self.keeper, self.forward = function, keeper, keeper.entry
        count, first_result = len(function.graph.outputs), len(args)
        self.returned = slice(count) if count > 1 else 0
        self.no_gradients = (None,) * (1 + first_result)
        self.zeros: tuple[Tensor, ...] | None = None  # for the outlines, once they serve many calls
        self.plan = plan = _plan_backward(keeper, tuple(needed)) if True in needed else None
        self.saved = self.kept = _picker([])
        self.shaping: list[int] = []
        self.outlines: list[Outline] = []
        self.afresh: tuple[Any, _Picker] | None = None  # the backward that reads no statistics
        if type(plan) is not Saving:
            return
        usual = _plan_backward(function, tuple(needed))  # it does without the statistics
        assert type(usual) is Saving
        self.plan = plan = plan._replace(inputs=usual.inputs, outlined=usual.outlined)
        tensors = {at for at, value in enumerate(args) if isinstance(value, Tensor)}
        results = range(first_result, first_result + len(keeper.graph.outputs))
        cotangents = range(results.stop, results.stop + count)
        saved = [at for at in (first_result - 1, *plan.inputs) if at in tensors]
        saved += [results[at] for at in plan.outputs]
        kept = [at for at in range(first_result) if at not in tensors]
        outlined = [at for at in plan.outlined if at in tensors]
        self.saved, self.kept = _picker(saved), _picker(kept)
        self.outlines = [Outline.of(args[at]) for at in outlined]
        if sum(output.value.kind is Kind.REAL for output in function.graph.outputs) > 1:
            self.shaping = plan.shaping

        at_hand = [*saved, *kept, *cotangents, *outlined]

        def wire(gradient: Gradient) -> tuple[Any, _Picker]:
            taken = gradient.arguments(function, range(first_result), results, cotangents)
            places = [*map(at_hand.index, [*taken, *range(first_result)[-3:]])]
            return gradient.function.entry, _picker(places)

        self.backward, self.arguments = wire(plan.gradient)
        self.afresh = None if keeper is function else wire(usual.gradient)
        places = {1 + at: index for index, at in enumerate(plan.gradient.wiring.targets)}
        self.gradients = _picker([places.get(at, -1) for at in range(1 + len(needed))] + [-1] * 3)

    def with_copies(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """No version counter would tell that a NumPy array or a list has changed."""
        function, copied = self.function, list(args)
        for at in self.plan.inputs if type(self.plan) is Saving else ():
            if isinstance(args[at], np.ndarray | list):
                array = binding.host_array(function.name, function.parameters[at], args[at])
                copied[at] = array.copy()
        return tuple(copied)

    def save(self, ctx: Any, args: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        # The attributes behind `set_materialize_grads` and `save_for_backward`.
        saved = self.saved(args + results)
        ctx.materialize_grads, ctx.to_save = False, saved
        ctx.recipe, ctx.kept, ctx.watched = self, self.kept(args), self.afresh and _watch(saved)
        if self.shaping:
            ctx.shaping = {at: Outline.of(results[at]) for at in self.shaping}

    def gather(self, ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        """The gradient's entry and its arguments, in the general case."""
        if isinstance(self.plan, Exception):
            raise type(self.plan)(*self.plan.args)
        given = list(cotangents)
        for at in self.shaping:
            given[at] = ctx.shaping[at].zeros() if given[at] is None else given[at]
        zeros = self.zeros or [each.zeros() for each in self.outlines]
        saved, entry, arguments = ctx.saved_tensors, self.backward, self.arguments
        if self.afresh and not _unchanged(ctx.watched, saved):
            entry, arguments = self.afresh
        *args, seeds = arguments((*saved, *ctx.kept, *given, *zeros))
        return entry, (*args, Drawn(seeds) if self.zeros is None else seeds)


def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    recipe: Recipe = ctx.recipe
    if recipe.zeros is None or cotangents[0] is None or recipe.shaping or ctx.watched:
        if recipe.plan is None or all(each is None for each in cotangents):
            return recipe.no_gradients
        entry, args = recipe.gather(ctx, cotangents)
    else:
        entry = recipe.backward
        args = recipe.arguments(ctx.saved_tensors + ctx.kept + cotangents + recipe.zeros)
    found = entry.call(*args)
    return recipe.gradients(found + (None,) if type(found) is tuple else (found, None))  # noqa: RUF005


class _Repeated(torch.autograd.Function):
    """For the calls that the C dispatcher has recognised: plain tensors, in reverse mode only."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *args: Any) -> Any:
        found = recipe.forward.call(*args)
        results = found if type(found) is tuple else (found,)
        recipe.save(ctx, args, results)
        return results[recipe.returned]

    backward = staticmethod(backward)


@lru_cache(maxsize=1024)
def named(base: type, name: str) -> Any:
    """The profiler and `grad_fn` go by the name of the class."""
    made = type(name, (base,), {})
    private.call_backward_directly(made)
    return made


def recorder(base: type, name: str) -> Any:
    """`Function.apply`, less its search for transforms and dead wrappers."""
    return super(torch.autograd.Function, named(base, name)).apply


def detour(recipe: Recipe, args: tuple[Any, ...]) -> Callable[..., Any]:
    """What records every call that has the same key as this one."""
    function = recipe.function
    if type(recipe.plan) is Saving:
        recipe.zeros = tuple(each.zeros() for each in recipe.outlines)
    record = partial(recorder(_Repeated, function.name), recipe)
    if recipe.keeper is function:
        return record
    # The key leaves out the numbers, but a keeper is chosen for the branches that they take.
    switching = function.program.switching
    places = [at for at, node in enumerate(function.graph.parameters) if node in switching]
    numbers = _picker(
        [at for at in places if type(args[at]) in (int, float) or isinstance(args[at], np.number)]
    )
    chosen_for = numbers(args)

    def record_if_alike(*given: Any) -> Any:
        return (record if numbers(given) == chosen_for else function.entry.slow)(*given)

    return record_if_alike if chosen_for else record
