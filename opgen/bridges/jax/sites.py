"""A call as JAX holds it in a jaxpr: the function, and all that is known of its arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opgen.caching import Memo
from opgen.ir.graph import Graph
from opgen.ir.node import Kind, Node, ancestors, walk
from opgen.plan.planner import Specialised
from opgen.runtime.function import Function

_PLACEHOLDERS = {Kind.BOOL: True, Kind.INT: 1, Kind.REAL: 1.0, Kind.SEED: 0}


@dataclass(frozen=True)
class Supplied:
    """An array that JAX supplies. A `number` holds the value of an attribute or a seed."""

    shape: tuple[int, ...]
    dtype: str
    number: bool = False


class Backend(NamedTuple):
    named: str | None  # by `backend=`
    on_host: str | None  # that, or else OPGEN_BACKEND


@dataclass(frozen=True, eq=False)
class Site:
    """`values` has a `Supplied` or a constant for each parameter, and then for each seed.

    `site_of` gives one object for equal calls, since JAX's caches know it by its identity.
    """

    function: Function
    values: tuple[Any, ...]
    outputs: tuple[Supplied | None, ...]
    backend: Backend
    draws: bool

    def __repr__(self) -> str:
        given = zip(self.function.parameters, self.values)
        shown = (f"{each.name}={value!r}" for each, value in given if type(value) is not Supplied)
        return f"{self.function.name}({', '.join(shown)})"

    @property
    def nodes(self) -> tuple[Node, ...]:
        return nodes_of(self.function)

    @property
    def operands(self) -> list[int]:
        """Their positions among the values."""
        return [at for at, value in enumerate(self.values) if type(value) is Supplied]

    def filled(self, operands: Iterable[Any]) -> list[Any]:
        """The values, with these for the operands."""
        return spread(self.values, operands)

    def results(self, made: Iterable[Any]) -> list[Any]:
        """One for each output, from those for the outputs that are present."""
        return spread(self.outputs, made)

    def taking(self, positions: Sequence[int], operand: Supplied) -> Site:
        """The site that takes these constants as operands."""
        values = tuple(operand if at in positions else each for at, each in enumerate(self.values))
        key = self.function, key_of(values), self.outputs, self.backend
        return _sites.get(key, lambda: dataclasses.replace(self, values=values))


_sites = Memo[Site](4096)


def nodes_of(function: Function) -> tuple[Node, ...]:
    return (*function.graph.parameters, *function.graph.seeds)


def spread(entries: Iterable[Any], given: Iterable[Any]) -> list[Any]:
    rest = iter(given)
    return [next(rest) if type(each) is Supplied else each for each in entries]


def is_number(value: object) -> bool:
    return type(value) is Supplied and value.number


def key_of(values: Iterable[Any]) -> tuple[Any, ...]:
    """It tells 0.0 from -0.0, and finds a NaN."""
    return tuple([repr(each) if type(each) is float else each for each in values])


def signatures(function: Function, values: Sequence[Any]) -> list[Any]:
    """As `Function.prepare` takes them. A number that is not known yet gets a placeholder."""
    return [
        value
        if type(value) is not Supplied
        else _PLACEHOLDERS[node.kind]
        if value.number
        else (value.shape, value.dtype)
        for node, value in zip(function.graph.parameters, values)
    ]


def traced_attributes(function: Function, values: Sequence[Any]) -> list[Node]:
    """Seeds are left out: neither a check nor a plan depends on one."""
    given = zip(function.graph.parameters, values)
    return [node for node, value in given if is_number(value) and node.kind is not Kind.SEED]


def _without_checks(graph: Graph, traced: Sequence[Node]) -> Graph:
    """The checks of traced attributes wait until the call runs."""
    checks = (c for c in graph.checks if set(traced).isdisjoint(ancestors([c.condition])))
    return graph._replace(checks=tuple(checks))


def _refuse_sizes(function: Function, traced: Sequence[Node]) -> None:
    """A condition passes, as its branches mostly agree. The plan's maker checks that they do."""
    shapes = (output.value.shape for output in function.graph.outputs)
    sizing = walk(shapes, lambda node: node.args[node.op == "select" :])
    for node in (each for each in traced if each.host and each in sizing):
        raise TypeError(
            f"{function.name}: `{node.param[0]}` decides the shape of a result, so JAX cannot "
            "trace it; pass a Python value, or name it in `static_argnames`"
        )


def specialise(function: Function, values: Sequence[Any]) -> Specialised:
    """Checks as much of a call as is known."""
    checked = function
    if traced := traced_attributes(function, values):
        _refuse_sizes(function, traced)
        checked = function.derived(
            ("unchecked", *traced), lambda: _without_checks(function.graph, traced)
        )
    return checked.prepare(signatures(function, values))[1]


def site_of(function: Function, values: tuple[Any, ...], backend: Backend, x64: bool) -> Site:
    """Without `x64`, results of 64 bits get 32."""

    def make() -> Site:
        found = specialise(function, values)
        outputs = tuple(
            each and Supplied(each[0], each[1] if x64 else each[1].replace("64", "32"))
            for each in found.outputs
        )
        traced = traced_attributes(function, values)
        may_draw = function.graph.seeds and not function.program.switching.isdisjoint(traced)
        return Site(function, values, outputs, backend, bool(found.draws or may_draw))

    return _sites.get((function, key_of(values), backend, x64), make)
