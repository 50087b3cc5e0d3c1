"""What a formula can read, and what it leaves behind besides its values."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from opgen.ir import build, meta
from opgen.ir.graph import Check
from opgen.ir.meta import FALSE, TRUE
from opgen.ir.node import Kind, Node
from opgen.language.values import Value

SEED = meta.attribute("seed", Kind.SEED)


class Callee(Protocol):
    """Another op, as a formula calls it."""

    @property
    def signature(self) -> inspect.Signature: ...

    def inline(self, arguments: Mapping[str, Value], scope: Scope) -> Value: ...


class Scope:
    """The names that a formula can read, and what it has required and drawn so far."""

    def __init__(
        self, values: Mapping[str, Node], callees: Mapping[str, Callee], draw_shape: Node
    ) -> None:
        self.values: dict[str, Value] = dict(values)
        self.fixed = dict.fromkeys(values, "an input or attribute")  # why each cannot be assigned
        self.partial: set[str] = set()  # assigned on some branches only
        self.declared: set[Node] = set()  # called ops' outputs whose dtype is declared
        self.callees, self.calls = callees, Counter[str]()
        self.choices: dict[Node, tuple[str, ...]] = {}  # of each enum attribute
        self.draw_shape, self.draws = draw_shape, 0
        self.guard = TRUE  # holds in the calls that reach the current branch
        self.checks: list[Check] = []
        self.names: dict[Node, str] = {}

    def node(self, name: str) -> Node:
        """The value of an input or attribute."""
        value = self.values[name]
        assert isinstance(value, Node)
        return value

    def take_draws(self, count: int) -> Node:
        seed = build.skip_draws(SEED, self.draws)
        self.draws += count
        return seed

    @contextmanager
    def under(self, condition: Node) -> Iterator[None]:
        outer = self.guard
        self.guard = build.select(outer, condition, FALSE)
        try:
            yield
        finally:
            self.guard = outer
