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
from opgen.runtime.keeper import Keepers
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


_routes = WeakKeyDictionary[Entry, dict[Function, _Route]]()
_keepers = WeakKeyDictionary[Entry, Keepers]()


def holding_arrays(args: Sequence[Any]) -> list[bool]:
    """Which of the positional arguments a pullback has an entry for."""
    return [any(map(rules.is_traced_array, trees.flatten(each)[0])) for each in args]


def _differentiated(
    entry: Entry, structure: trees.Structure, holding: list[bool]
) -> tuple[list[int], list[int | None], list[bool]]:
    """The leaves that get a gradient, each parameter's leaf, and which parameters need one."""
    leaves = [at for at, holds in enumerate(structure.spread(holding, "")) if holds]
    fed = [leaf if source is Origin.ARGUMENT else None for source, leaf in entry.feeds]
    # A NumPy scalar that also gives an attribute its value would get only part of its gradient.
    attributes = {leaf for leaf, each in zip(fed, entry.function.parameters) if each.node.host}
    differentiated = set(leaves) - attributes
    return leaves, fed, [leaf in differentiated for leaf in fed]


def _route(
    entry: Entry, structure: trees.Structure, holding: list[bool], function: Function
) -> _Route:
    leaves, fed, wanted = _differentiated(entry, structure, holding)
    gradient = function.gradient_for(wanted)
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


def _keeper(entry: Entry, args: tuple[Any, ...], arguments: Sequence[Any]) -> Function:
    """The entry's function, or one that also gives statistics for its gradient."""
    function = entry.function
    prepare = function.reduces and bridges.preparer(arguments)
    if not prepare:
        return function
    if entry not in _keepers:
        wanted = _differentiated(entry, trees.flatten(args)[1], holding_arrays(args))[2]
        _keepers[entry] = Keepers(function, wanted)
    return _keepers[entry].choose(arguments, prepare)


def _keeps_precision(entry: Entry, results: Sequence[Any], cotangents: Sequence[Any]) -> bool:
    """A wider cotangent widens the gradient's kernel, which the statistics would not suit."""
    given = (each for each, kept in zip(cotangents, entry.fixed) if kept is ...)
    return all(
        str(getattr(each, "dtype", None)) == str(result.dtype)
        for result, each in zip(results, given)
        if result is not None and each is not None and type(each) not in (int, float)
    )


def run_for_vjp(
    traced: Traced, args: tuple[Any, ...], kwargs: dict[str, Any], backend: str | None
) -> tuple[Any, trees.Structure, Pull]:
    """The outputs, their structure, and what takes a cotangent for each of its leaves."""
    with sys.modules["torch"].enable_grad() if "torch" in sys.modules else nullcontext():
        entry, arguments = traced.lookup(args, kwargs)  # so that a `no_grad` inside it counts
    backend = one_backend(backend, entry.backend)
    seeds = bridges.draw_seeds(entry.function, arguments)
    plain, keeper = entry.function, _keeper(entry, args, arguments)
    results = keeper.call(arguments, None, backend, seeds)
    count = len(plain.graph.outputs)
    # A gradient differentiates a statistic through the arguments, and not through this call.
    statistics = [each.detach() if hasattr(each, "detach") else each for each in results[count:]]
    results = results[:count]
    routes = _routes.get(entry) or _routes.setdefault(entry, {})
    if keeper is not plain or plain not in routes:  # the caller may change its containers
        find_route = partial(_route, entry, trees.flatten(args)[1], holding_arrays(args))

    def pull(cotangents: Sequence[Any]) -> Sequence[Any]:
        reuses = statistics and _keeps_precision(entry, results, cotangents)
        function, kept = (keeper, statistics) if reuses else (plain, [])
        route = routes.get(function) or routes.setdefault(function, find_route(function))
        values = *arguments, *results, *kept, *cotangents
        found = route.function.call([values[at] for at in route.taken], None, backend, seeds)
        gradients: Sequence[Any] = route.structure.build(
            [None if at is None else found[at] for at in route.given]
        )
        return gradients

    return entry.rebuild(results), entry.structure, pull
