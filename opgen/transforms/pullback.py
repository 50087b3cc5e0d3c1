"""`vjp` outside any trace: runs a function now, and its gradient whenever it is asked to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opgen import bridges
from opgen.runtime.function import Function
from opgen.transforms import rules, trees
from opgen.transforms.trace import Origin, one_backend
from opgen.transforms.traced import Traced
from opgen.transforms.traces import Entry

Pull = Callable[[Sequence[Any]], Sequence[Any]]


class _Route(NamedTuple):
    """How one trace's gradient is called."""

    function: Function
    taken: list[int]  # its arguments, among the forward's arguments, its results and the cotangents
    given: list[int | None]  # for each leaf of the positional arguments, the output for it
    structure: trees.Structure  # of those that hold arrays


_routes = WeakKeyDictionary[Entry, _Route]()


def holding_arrays(args: Sequence[Any]) -> list[bool]:
    """Which of the positional arguments a pullback has an entry for."""
    return [any(map(rules.is_traced_array, trees.flatten(each)[0])) for each in args]


def _route(entry: Entry, structure: trees.Structure, holding: list[bool]) -> _Route:
    function = entry.function
    leaves = [at for at, holds in enumerate(structure.spread(holding, "")) if holds]
    fed = [leaf if source is Origin.ARGUMENT else None for source, leaf in entry.feeds]
    # A NumPy scalar that also gives an attribute its value would get only part of its gradient.
    attributes = {leaf for leaf, each in zip(fed, function.parameters) if each.node.host}
    differentiated = set(leaves) - attributes
    gradient = function.gradient_for([leaf in differentiated for leaf in fed])
    assert gradient is not None
    first_result = len(function.parameters)
    first_cotangent = first_result + len(function.graph.outputs)
    cotangents = [first_cotangent + at for at, kept in enumerate(entry.fixed) if kept is ...]
    taken = gradient.arguments(
        function, range(first_result), range(first_result, first_cotangent), cotangents
    )
    outputs = {fed[target]: at for at, target in enumerate(gradient.wiring.targets)}
    return _Route(
        gradient.function,
        taken,
        list(map(outputs.get, leaves)),
        structure._replace(parts=tuple(p for p, holds in zip(structure.parts, holding) if holds)),
    )


def run_for_vjp(
    traced: Traced, args: tuple[Any, ...], kwargs: dict[str, Any], backend: str | None
) -> tuple[Any, trees.Structure, Pull]:
    """The outputs, their structure, and what takes a cotangent for each of its leaves."""
    with sys.modules["torch"].enable_grad() if "torch" in sys.modules else nullcontext():
        entry, arguments = traced.lookup(args, kwargs)  # so that a `no_grad` inside it counts
    backend = one_backend(backend, entry.backend)
    seeds = bridges.draw_seeds(entry.function, arguments)
    results = entry.function.call(arguments, None, backend, seeds)
    route = _routes.get(entry)
    if route is None:  # the caller may change its containers before it pulls
        find_route = partial(_route, entry, trees.flatten(args)[1], holding_arrays(args))

    def pull(cotangents: Sequence[Any]) -> Sequence[Any]:
        nonlocal route
        route = route or _routes.setdefault(entry, find_route())
        values = *arguments, *results, *cotangents
        found = route.function.call([values[at] for at in route.taken], None, backend, seeds)
        gradients: Sequence[Any] = route.structure.build(
            [None if at is None else found[at] for at in route.given]
        )
        return gradients

    return entry.rebuild(results), entry.structure, pull
