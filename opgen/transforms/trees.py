"""Nested tuples, lists and dicts of arguments and results."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

_SEQUENCES = (tuple, list)
_CONTAINERS = (*_SEQUENCES, dict)


class Structure(NamedTuple):
    """A container without its leaves. `kind` is None for a leaf."""

    kind: Any = None
    keys: tuple[Any, ...] = ()
    parts: tuple[Structure, ...] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        values = [next(leaves) if part is LEAF else part._build(leaves) for part in self.parts]
        if issubclass(self.kind, dict):
            made = self.kind.__new__(self.kind)  # a subclass may take any arguments
            base = OrderedDict if issubclass(self.kind, OrderedDict) else dict
            for key, value in zip(self.keys, values):
                base.__setitem__(made, key, value)
            return made
        return self.kind(*values) if hasattr(self.kind, "_fields") else self.kind(values)

    def all_keys(self) -> list[Any]:
        return [*self.keys, *(key for part in self.parts if part.kind for key in part.all_keys())]

    def leaf_count(self) -> int:
        return 1 if self.kind is None else sum(part.leaf_count() for part in self.parts)

    def spread(self, prefix: Any, what: str) -> list[Any]:
        """For each leaf, the entry of `prefix` above it. One value stands for a whole container."""
        if not isinstance(prefix, _CONTAINERS) or (not self.kind and type(prefix) is list):
            return [prefix] * self.leaf_count()
        by_key = self.kind is not None and issubclass(self.kind, dict)
        fits = self.kind and by_key == isinstance(prefix, dict) and len(prefix) == len(self.parts)
        if not fits or (by_key and set(prefix) != set(self.keys)):
            found = (
                "one value" if self.kind is None else f"a {self.kind.__name__} of {len(self.parts)}"
            )
            raise ValueError(f"{what} has {len(prefix)} entries for {found}")
        entries = [prefix[key] for key in self.keys] if by_key else prefix
        return [
            leaf for part, entry in zip(self.parts, entries) for leaf in part.spread(entry, what)
        ]


LEAF = Structure()


def flat_tuple(count: int) -> Structure:
    return Structure(tuple, (), (LEAF,) * count)


def is_number_list(value: object) -> bool:
    """A list of numbers, to any depth, counts as an array."""
    return (
        type(value) is list
        and bool(value)
        and all(
            isinstance(each, int | float | np.generic) or is_number_list(each) for each in value
        )
    )


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []

    def visit(value: Any) -> Structure:
        if isinstance(value, dict):
            kind = dict if isinstance(value, defaultdict) else type(value)
            return Structure(kind, tuple(value), tuple(map(visit, value.values())))
        if isinstance(value, _SEQUENCES) and not is_number_list(value):
            return Structure(type(value), (), tuple(map(visit, value)))
        leaves.append(value)
        return LEAF

    return leaves, visit(tree)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.build(map(function, leaves))
