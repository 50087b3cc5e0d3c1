"""Evaluates a graph node by node, with bounds. No generated code or launch plan takes part."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgen.codegen.positions import extreme_position
from opgen.ir import dtypes
from opgen.ir.evaluate import ArrayType, Evaluator
from opgen.ir.graph import Graph
from opgen.ir.index_maps import Joined, Looked, Ranked, Reduced, Scanned, Sent
from opgen.ir.indexing import TopK
from opgen.ir.node import Kind, Node, walk
from opgen.ir.scans import Sequential
from opgen.ir.shapes import Dim
from opgen.ir.structural import Index, Role, Structural, Uniform, mixes, structure
from opgen.tools.check import bit_bounds, positions, precise, scans
from opgen.tools.check.bounds import Arithmetic, Bounds, divides_by_zero, image
from opgen.tools.check.precise import Array


def _type_of(value: Any) -> ArrayType | None:
    if value is None or not isinstance(value, np.ndarray):
        return None if value is None else ArrayType((), None)
    return ArrayType(tuple(map(Dim, value.shape)), dtypes.name_of(value.dtype))


def _own_extreme(node: Node) -> Node | None:
    """The reduction or the scan, if the node is `x == max(x)`, or the like with `cummax`."""
    if node.op != "equal":
        return None
    x, top = node.args
    top = top.args[0] if top.op == "stop_gradient" else top
    is_extreme = top.op == "cummax" or (top.op == "reduce" and top.param != "sum")
    return top if is_extreme and top.args[0] is x else None


class Interpreter:
    """One call of a graph. `arguments` has its inputs and attributes by name; the rest are None."""

    def __init__(self, graph: Graph, arguments: Mapping[str, Any], seed: int) -> None:
        self.graph, self.arguments = graph, arguments
        bound: dict[Node, Any] = dict.fromkeys(graph.seeds, seed)
        for node in graph.parameters:
            value = arguments.get(node.param[0])
            bound[node] = value if node.host else _type_of(value)
        self.host = Evaluator(bound)
        self.outputs = {out.name: out.value for out in graph.outputs if self.host(out.present)}
        self.nodes = walk(self.outputs.values(), self._operands)

    def _operands(self, node: Node) -> Sequence[Node]:
        if node.host:
            return ()
        if node.op == "result":
            return (node.args[0].args[node.param],)
        args = op.values() if (op := structure(node)) else self.host.live_args(node)
        return [arg for arg in args if arg.kind.numeric]

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(map(int, self.host(node.shape)))

    def dtype(self, node: Node) -> str:
        return str(self.host(node.dtype) or "float64")

    @property
    def is_pointwise(self) -> bool:
        """Whether each element of an output reads one element of each input."""
        return all(
            not mixes(node) or (node.op == "rearrange" and node.args[0].op == "input")
            for node in self.nodes
        )

    @property
    def is_ordered(self) -> bool:
        """Whether it scans along an axis, or ranks elements."""
        return any(
            isinstance(structure(node), Sequential | TopK) or extreme_position(node)
            for node in self.nodes
        )

    def constants(self) -> list[float]:
        """The numbers that the formula reads, which is where its kinks tend to be."""
        numbers = (self.host(n) for n in self.nodes if n.host and n.kind in (Kind.REAL, Kind.INT))
        return sorted({abs(float(number)) for number in numbers if np.isfinite(number)})

    def run(
        self,
        arithmetic: Arithmetic,
        given: Mapping[str, Bounds] | None = None,
        frozen: Mapping[Node, Bounds] | None = None,
        *,
        open_poles: bool = False,
    ) -> dict[Node, Bounds]:
        """Each node's bounds. `given` replaces the values of some inputs.

        With the `frozen` result of an earlier run, this is the function that the gradient is the
        derivative of: what is hidden from the gradient stays as it was in that run.

        With `open_poles`, a division by zero may give anything, NaN too. That marks what is
        computed from it even where IEEE rules lead back to a number, as in `0 * tanh(x / 0)`.
        """
        found: dict[Node, Bounds] = {}
        for node in self.nodes:
            args = [found[arg] for arg in self._operands(node)]
            if node.host or node.op == "input":
                replaced = (given or {}).get(node.param[0]) if node.op == "input" else None
                found[node] = self._leaf(node, arithmetic, replaced)
            elif frozen and (node.op == "stop_gradient" or _own_extreme(node)):
                found[node] = Bounds.exactly(frozen[node].value)
            elif frozen and node.op in ("surrogate", "cast") and node.kind is Kind.REAL:
                before = Bounds.exactly(frozen[self._operands(node)[-1]].value)
                change = arithmetic.apply("subtract", [args[-1], before])
                found[node] = arithmetic.apply("add", [Bounds.exactly(frozen[node].value), change])
            else:
                found[node] = self._compute(node, args, arithmetic)
            if open_poles and node.kind is Kind.REAL:
                pole = self._host_pole(node) if node.host else divides_by_zero(node.op, args)
                found[node] = found[node].spanning(pole, -np.inf, np.inf, True)
        return found

    def _host_pole(self, root: Node) -> bool:
        """Whether an expression of attributes and sizes divides by zero."""

        def operands(node: Node) -> Sequence[Node]:
            args = (self.host.taken(node),) if node.op == "select" else node.args
            return [arg for arg in args if arg.kind is Kind.REAL and node.kind is Kind.REAL]

        return any(
            divides_by_zero(node.op, [Bounds.exactly(self.host(arg)) for arg in operands(node)])
            for node in walk([root], operands)
        )

    def results(self, found: Mapping[Node, Bounds]) -> dict[str, Bounds]:
        """The outputs of a run, not yet rounded to their storage types."""
        return {name: found[n].broadcast(self.shape(n)) for name, n in self.outputs.items()}

    def _leaf(self, node: Node, arithmetic: Arithmetic, replaced: Bounds | None) -> Bounds:
        wanted = {Kind.REAL: arithmetic.wide, Kind.INT: np.int64, Kind.BOOL: np.bool_}[node.kind]
        if replaced is not None:
            return image("to_bool", lambda x: x.astype(wanted), [replaced])
        value = self.host(node) if node.host else self.arguments[node.param[0]]
        if node.kind is not Kind.REAL:
            return Bounds.exactly(np.asarray(value).astype(wanted))
        if isinstance(value, np.ndarray):
            return Bounds.exactly(value.astype(np.float64).astype(wanted))
        return arithmetic.constant(float(value))

    def _compute(self, node: Node, args: list[Bounds], arithmetic: Arithmetic) -> Bounds:
        if op := structure(node):
            return self._structural(node, op, args, arithmetic)
        match node.op:
            case "surrogate" if arithmetic.lenient:  # a finite difference moves it as far as `like`
                return args[0].widened(args[1].high - args[1].low)
            case "select" | "result" | "typed" | "stop_gradient" | "surrogate":
                return args[0]
            case "cast":
                return arithmetic.store(args[0], self.host(node.args[1]))
            case "saturate":
                dtype = self.host(node.args[1])
                return image(node.op, lambda x: precise.saturated(x, dtype), args)
            case "to_bits":
                return bit_bounds.to_bits(args[0], self.host(node.args[1]) or "float64")
            case "from_bits":
                name = self.host(node.args[1]) or "float64"
                return bit_bounds.from_bits(args[0], name, arithmetic)
            case "lookup":
                return bit_bounds.lookup(args[0], node.param, arithmetic)
            case "equal" if top := _own_extreme(node):
                return self._is_extreme(top, args, arithmetic)
        return arithmetic.apply(node.op, args)

    def _is_extreme(self, top: Node, args: list[Bounds], arithmetic: Arithmetic) -> Bounds:
        """`x == max(x)`. However x is rounded, the only element that can be largest is."""
        shape, axes = self.shape(top.args[0]), self.host(top.args[1])
        found = arithmetic.apply("equal", args).broadcast(shape)
        if top.op == "cummax":
            return found.spanning(scans.leads(args[0].broadcast(shape), axes[0]), True, True)
        rivals = np.sum(found.high, axes, keepdims=True)
        return found.spanning(found.high & (rivals == 1) & ~args[1].nan, True, True)

    def _structural(
        self, node: Node, op: Structural, args: list[Bounds], arithmetic: Arithmetic
    ) -> Bounds:
        """A view moves elements by its NumPy spelling, not by the strides that kernels follow."""
        if op.role is Role.BROADCAST:
            return args[0]
        shape, values = self.shape(node), op.values()
        match op:
            case Uniform(seed, draw=draw):
                drawn = precise.uniform(self.host(seed), shape, draw)
                return Bounds.exactly(drawn.astype(arithmetic.wide))
            case Index(axis=axis):
                sizes = [
                    n if at in self.host(axis) else 1 for at, n in enumerate(shape, -len(shape))
                ]
                return Bounds.exactly(np.arange(math.prod(sizes)).reshape(sizes))

        def moved(*fields: Array) -> Array:
            given = dict(zip(values, fields))
            return op.numpy()(*(given[a] if a in given else self.host(a) for a in node.args))

        args = [arg.broadcast(self.shape(of)) for arg, of in zip(args, values)]
        match op.index_map(self.host):
            case Reduced(how, over):
                terms = args[0].broadcast(np.broadcast_shapes(args[0].value.shape, shape))
                total = arithmetic.reduce(how, terms, over)
                return total.map(lambda field: np.reshape(field, shape))
            case Joined():
                return Bounds(*map(moved, *args))
            case Looked(along, relative):
                return positions.looked_up(args[0], args[1], along, relative)
            case Sent(along, how):
                return positions.sent(arithmetic, args[0], args[1], args[2], along, how)
            case Ranked(along):
                return positions.ranked(args[0], along, shape[along])
            case Scanned() as scan:
                return scans.scanned(arithmetic, scan, [arg.broadcast(shape) for arg in args])
        return args[0].map(moved)
