"""Follows PyTorch's symbolic sizes and ints through a call's host nodes.

The nodes are evaluated on example values, and each axis of a result is traced back to what it was
made from. Wherever a symbol makes a choice, `int` or `bool` of it ties the compiled code to that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opgen.ir import resizing
from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node
from opgen.ir.shapes import Dim


def _least(first: Any, second: Any) -> Any:
    """With no guard, and as one of the two where the sizes' known ranges say which."""
    if type(first) is int and type(second) is int:
        return min(first, second)
    # Importing this loads SymPy, which only a call with symbols has done already.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(first <= second):
        return first
    if statically_known_true(second <= first):
        return second
    return torch.sym_min(first, second)  # type: ignore[no-untyped-call]


def _by_positive(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """PyTorch's symbols divide as formulas do only where neither number is negative."""
    return lambda a, b: divide(a, b) if a >= 0 and b > 0 else None


# What the host functions of ints are on symbols. None stands for no formula.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": _by_positive(operator.floordiv),
    "remainder": _by_positive(operator.mod),
    "minimum": _least,
    "maximum": lambda a, b: -_least(-a, -b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "cut": lambda position: position,
}


def _is_symbol(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymBool)


class Symbols:
    """`evaluate` has evaluated no shape yet, and `nodes` come after their arguments."""

    def __init__(
        self, evaluate: Evaluator, given: Mapping[Node, Any], nodes: Sequence[Node]
    ) -> None:
        self._evaluate = evaluate
        self._numbers = {node: value for node, value in given.items() if _is_symbol(value)}
        self._sizes = {
            id(axis): (axis, size)
            for node, value in given.items()
            if isinstance(value, Tensor)
            for axis, size in zip(evaluate(node).shape, value.shape)
        }
        self._computed: list[Dim] = []
        self._divided: dict[str, Any] = {}  # each size that was unflattened, by its parts' product
        for node in nodes:
            if resized := resizing.resized(node, evaluate):
                self._resize(node, resized)
            elif _is_symbol(value := self._formula(node)):
                self._numbers[node] = value

    def shape(self, node: Node) -> list[Any]:
        return list(map(self._size, self._evaluate(node.shape)))

    def settle(self, roots: Iterable[Node]) -> None:
        """Ties the compiled code to what the roots choose, and to which of their axes broadcast.

        torch.compile never makes an input's size of 1 symbolic, but a computed size may be 1.
        """
        self._tie(roots)
        for axis in self._computed:
            family = {
                str(size) for each, size in self._sizes.values() if each.family == axis.family
            }
            size = self._size(axis)
            if _is_symbol(size) and size.node.hint is not None and (axis == 1 or len(family) > 1):
                bool(size == 1)

    def _size(self, axis: Dim) -> Any:
        return self._sizes.get(id(axis), (axis, int(axis)))[1]

    def _ints(self, node: Node) -> list[Any]:
        ints = [arg for arg in node.args if arg.kind is Kind.INT]
        return [self._numbers[arg] if arg in self._numbers else self._evaluate(arg) for arg in ints]

    def _tie(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self._numbers:
                (bool if node.kind is Kind.BOOL else int)(self._numbers[node])

    def _resize(self, node: Node, resized: resizing.Resized) -> None:
        """Each such axis gets a `Dim` of its own: a slice may take all of its example."""
        self._tie(arg for arg in node.args if arg.kind is not Kind.INT)
        lengths = list(map(self._size, resized.read))
        sizes = resized.sizes(_least, *lengths, *self._ints(node))
        if len(sizes) > len(lengths) == 1 and _is_symbol(product := math.prod(sizes)):
            self._divided[str(product)] = lengths[0]
        shape = list(self._evaluate(node))
        for at, size in zip(resized.made, sizes):
            shape[at] = axis = Dim(shape[at], shape[at].start, shape[at].total)
            self._sizes[id(axis)] = axis, self._divided.get(str(size), size)
            self._computed.append(axis)
        self._evaluate.bind(node, tuple(shape))

    def _formula(self, node: Node) -> Any:
        """A host node's value, if that is a symbol. Otherwise its arguments are tied."""
        if node.op == "size":
            shape, along = map(self._evaluate, node.args)
            axes = [shape[at] for at in along]
            return math.prod(
                self._size(axis) if axis == axis.total else axis.total for axis in axes
            )
        if node.op == "is_none" or self._numbers.keys().isdisjoint(node.args):
            return None
        if node.op == "select":
            taken = self._evaluate.taken(node)
            self._tie(node.args[:1] if node.kind is Kind.INT else (node.args[0], taken))
            return self._numbers.get(taken) if node.kind is Kind.INT else None
        if node.op in _FORMULAS and node.args[0].kind is Kind.INT:
            found = _FORMULAS[node.op](*self._ints(node))
            if found is not None:
                return found
        self._tie(node.args)
        return None
