"""One run of a Python function on tracers, and the graph that it leaves."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from opgen import bridges
from opgen.ir import build, derive, dtypes, integers, meta
from opgen.ir.evaluate import Evaluator
from opgen.ir.graph import Check, Graph, Output
from opgen.ir.node import Kind, Node, ancestors, arrays, walk
from opgen.ir.rewrite import Inliner, Rewriter, Stripper
from opgen.ir.shapes import ShapeError
from opgen.plan.call import array_type
from opgen.plan.naming import Namer
from opgen.runtime import backends, binding, device_arrays
from opgen.runtime.binding import Parameter
from opgen.runtime.function import Function, intercepted
from opgen.runtime.seeds import Seeds
from opgen.transforms.diagnostics import Place, refuse, refuse_leak
from opgen.transforms.numpy_types import NumpyTypes
from opgen.transforms.pruning import Pruner
from opgen.transforms.tracer import Level, Tracer

_MADE_ARRAY = "it makes an array of its own"


class Origin(enum.IntEnum):
    ARGUMENT = 1  # a leaf of the call's arguments
    CLOSED_OVER = 2  # an array that the function closes over
    CONSTANT = 3  # a value made while tracing


class Feed(NamedTuple):
    """Where a parameter of the graph gets its value: a position, or for a constant the value."""

    source: Origin
    what: Any


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not isinstance(value, str)
    if isinstance(value, type | Tracer):
        return False
    return (hasattr(value, "shape") and hasattr(value, "dtype")) or bool(device_arrays.read(value))


def describe(value: Any) -> tuple[tuple[int, ...], str]:
    """An array's shape and dtype, whatever library it is of."""
    if not hasattr(value, "dtype"):
        value = device_arrays.read(value)
    dtype = value.dtype
    name = (
        dtypes.name_of(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    )
    if name not in dtypes.KINDS:
        raise TypeError(f"a traced function takes arrays of real numbers, not of {dtype}")
    return tuple(value.shape), name


def one_backend(first: str | None, second: str | None) -> str | None:
    if first and second and first != second:
        raise ValueError(
            f"a traced function runs on one back end, but both {first!r} and {second!r} are named"
        )
    return first or second


def _elements(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value]
    return [element for part in value for element in _elements(part)]


class Trace:
    """`closed_over` numbers the watched arrays by identity.

    A trace that may be repeated with other numbers sets `lifts`: they become kernel arguments, and
    not literals, so that the repeat compiles nothing.
    """

    def __init__(self, closed_over: Mapping[int, int], lifts: bool) -> None:
        self._closed_over, self._lifts = closed_over, lifts
        self.backend: str | None = None  # as named inside the function
        self._namer, self._evaluate = Namer(), Evaluator({})
        self._captured: dict[int, Node] = {}
        self._checks: dict[Check, None] = {}
        self._calls = Counter[str]()
        self._lifted: dict[tuple[Kind, str], Node] = {}
        self._scalars: dict[Node, float] = {}  # the value of each 0-d input, in the traced call
        self._slots = 0
        self.feeds: dict[Node, Feed] = {}
        self.names: dict[Node, str] = {}
        self.known: dict[Node, Any] = {}  # array arguments that may serve as axes, flags or seeds
        self.fresh_seeds: list[Node] = []
        self.streams: list[Node] = []  # seeds of the calls so far, whose draws `vmap` may spread
        self.level = Level(self)
        self.needs_sizes = False  # the graph holds for the traced sizes and `known` values only
        self.fleeting: str | None = None  # why the graph holds for this call only
        self.made_scalars = False  # it took NumPy scalars, which may be constants or not
        self.warnings: dict[Place, str] = {}
        self.types = NumpyTypes(self)

    @contextmanager
    def running(self) -> Iterator[None]:
        with intercepted(self), self.nested():
            yield

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer, self.level = self.level, Level(self)
        try:
            yield
        finally:
            self.level.closed, self.level = True, outer

    def wrap(self, node: Node) -> Tracer:
        return Tracer(node, self.level)

    def slot(self, kind: Kind, shape: Node, dtype: Node) -> Node:
        self._slots += 1
        return build.slot(f"argument {self._slots}", kind, shape, dtype)

    def array(self, name: str, value: Any, feed: Feed) -> Node:
        shape, dtype = describe(value)
        node = build.array_input(self._namer(name), dtypes.KINDS[dtype])
        self._evaluate.bind(node, array_type((tuple(map(bridges.example_size, shape)), dtype)))
        self.feeds[node] = feed
        if isinstance(value, np.ndarray | np.generic) and not shape:
            self._scalars[node] = float(value)
        return node

    def number(self, name: str, value: Any, feed: Feed, kind: Kind = Kind.REAL) -> Node:
        node = meta.attribute(self._namer(name), kind)
        self._evaluate.bind(node, value)
        self.feeds[node] = feed
        return node

    def _constant(self, name: str, value: Any, kind: Kind) -> Node:
        """A number that is fixed for this trace, but reaches the kernel as an argument."""
        return self.number(name, value, Feed(Origin.CONSTANT, value), kind)

    def _lifted_number(self, value: float, kind: Kind) -> Node:
        """Equal numbers share a node, as literals do, so that the same rewrites apply."""
        key = kind, repr(value)
        if key not in self._lifted:
            self._lifted[key] = self._constant("constant", value, kind)
        return self._lifted[key]

    def lift(self, value: Any) -> Node:
        """The node for anything that the function computes with."""
        if isinstance(value, Tracer):
            if value.trace is not self:
                refuse_leak()
            return value.node
        if value is None:
            return meta.ABSENT
        if binding.is_python_number(value):
            literal = meta.const(value)
            # Small halves and wholes stay, as the rewrites look for them.
            if not self._lifts or (abs(value) <= 4 and float(2 * value).is_integer()):
                return literal
            return self._lifted_number(literal.param, literal.kind)
        if isinstance(value, np.generic) and is_array(value):
            self.made_scalars, (_, dtype) = True, describe(value)
            number = float(value) if dtype in dtypes.FLOATS else value.item()
            number = integers.wrapped(int(number)) if dtype == "uint64" else number
            node = self._lifted_number(number, dtypes.KINDS[dtype])
            return self.types.numpy_scalar(node, dtype)
        if isinstance(value, list | tuple):
            leaves = _elements(value)
            if any(isinstance(leaf, Tracer) and not leaf.node.host for leaf in leaves):
                refuse("a sequence of traced arrays is not an array", "use np.concatenate")
            self.made_scalars |= any(isinstance(leaf, np.generic) for leaf in leaves)
            if any(isinstance(leaf, np.ndarray) for leaf in leaves):
                self.fleeting = _MADE_ARRAY
            value = np.asarray(value)
            return self.array("constant", value, Feed(Origin.CONSTANT, value))
        if not is_array(value):
            refuse(f"a {type(value).__name__} is not an array or a number", "pass one of those")
        if id(value) not in self._captured:
            at = self._closed_over.get(id(value))
            if at is None:
                self.fleeting = _MADE_ARRAY
            feed = Feed(Origin.CONSTANT, value) if at is None else Feed(Origin.CLOSED_OVER, at)
            self._captured[id(value)] = self.array("captured", value, feed)
        return self._captured[id(value)]

    def example(self, node: Node, context: str = "while tracing") -> Any:
        """A host node's value in the call that is being traced."""
        try:
            return self._evaluate(node)
        except ShapeError as problem:
            raise ValueError(f"{context}: {problem}") from None

    def concretise(self, node: Node) -> Any:
        """The value of a `known` node or an expression of sizes, which ties the graph to it.

        None for anything else.
        """
        if node in self.known:
            self.needs_sizes = True
            return self.known[node]
        node = self._on_host(node, floats=False)
        if not node.host or any(map(self._varies, ancestors([node]))):
            return None
        self.needs_sizes = True
        return self.example(node)

    def _on_host(self, node: Node, floats: bool) -> Node:
        """An expression of NumPy scalar arguments, as one of numbers. Any other stays as it is."""
        sources = [each for each in arrays([node]) if each.op in ("input", "slot")]
        if not sources or not all(
            each in self._scalars and (each in self.known or (floats and each.kind is Kind.REAL))
            for each in sources
        ):
            return node
        numbers = {
            each: meta.const(self.concretise(each))
            if each in self.known
            else self.number(each.param[0], self._scalars[each], self.feeds[each])
            for each in sources
        }
        return Stripper()(Rewriter(numbers)(node))

    def fixed(self, node: Node) -> bool:
        """Whether a host number has the same value in every call that this trace serves."""
        parts = walk([node], lambda each: [arg for arg in each.args if arg.kind.numeric])
        return not any(each.op == "size" or self._varies(each) for each in parts)

    def _varies(self, node: Node) -> bool:
        feed = self.feeds.get(node)
        return node.op == "attr" and not (feed and feed.source is Origin.CONSTANT)

    def use_backend(self, backend: str | None) -> None:
        self.backend = one_backend(self.backend, backend)

    def require(self, check: Check) -> None:
        if check.condition is not meta.TRUE:
            self._checks[check] = None

    def rewrite(self, nodes: Sequence[Node], rewriter: Rewriter) -> list[Node]:
        found = list(map(rewriter, nodes))
        self.names |= rewriter.carry(self.names)
        self.types.carry(rewriter)
        return found

    def __call__(
        self, function: Function, arguments: Sequence[Any], out: Any, backend: str | None, seed: Any
    ) -> list[Any]:
        """Inlines a call of an op."""
        if out is not None:
            refuse(f"{function.name} cannot write to `out` while it is traced", "use its result")
        backends.check_name(function.name, backend)
        self.use_backend(backend)
        replacements = {
            each.node: self._argument(function, each, value)
            for each, value in zip(function.parameters, arguments)
        }
        replacements |= dict(zip(function.graph.seeds, self._seeds(function, seed, replacements)))
        graph = derive.rewritten(function.graph, Inliner(replacements, self._calls))
        for check in graph.checks:
            self.require(check)
        self.names = dict(graph.names) | self.names
        present = [self.example(output.present) for output in graph.outputs]
        return [
            self._result(o.value) if there else None for o, there in zip(graph.outputs, present)
        ]

    def _result(self, node: Node) -> Tracer:
        """An op returns arrays, so a call on Python numbers alone gives float64."""
        if node.kind is Kind.REAL and self.example(node.dtype) is None:
            node = build.typed(node, meta.dtype("float64"))
        return self.wrap(node)

    def _seeds(self, function: Function, seed: Any, arguments: Mapping[Node, Node]) -> list[Node]:
        count = len(function.graph.seeds)
        if seed is None and not function.redraws:
            nodes = [meta.attribute(self._namer("seed"), Kind.SEED) for _ in range(count)]
            self.fresh_seeds += nodes
        else:
            if isinstance(seed, Tracer) and (seed := self.concretise(self.lift(seed))) is None:
                refuse("a seed cannot be traced", "pass it as a Python int")
            values = function.seeds(seed, seed is None and self._draws(function, arguments))
            nodes = [self._constant("seed", value, Kind.SEED) for value in values]
        if not isinstance(seed, Seeds):  # a pullback's draws were made before any `vmap` here
            self.streams += nodes
        return nodes

    def _draws(self, function: Function, arguments: Mapping[Node, Node]) -> bool:
        """Whether the call itself draws. Its arguments may come from draws of their own."""
        probe = meta.attribute("the seed of this call", Kind.SEED)
        replacements = {**arguments, **dict.fromkeys(function.graph.seeds, probe)}
        outputs = derive.rewritten(function.graph, Rewriter(replacements)).outputs
        return probe in ancestors(output.value for output in outputs)

    def _argument(self, function: Function, parameter: Parameter, value: Any) -> Node:
        kind, what = parameter.node.kind, f"`{parameter.name}` of {function.name}"
        if parameter.node.host:
            return self._attribute(function, parameter, value, what)
        if value is None and not (parameter.optional or parameter.node in function.graph.built_in):
            raise TypeError(f"{function.name}: `{parameter.name}` must be an array, not None")
        node = self.lift(value)
        if node.kind is Kind.REAL and node is not meta.ABSENT:
            binding.check_dtype(function.name, parameter, "float64", "floats")
        if kind is Kind.REAL and self.types.is_stored_as_real(node):
            return self.types.as_real(node)
        if kind is Kind.REAL and node.kind is not kind and not node.host:
            return build.typed(build.convert(node, kind), meta.dtype("float64"))
        return build.convert(node, kind)

    def _attribute(self, function: Function, parameter: Parameter, value: Any, what: str) -> Node:
        kind = parameter.node.kind
        self.made_scalars |= isinstance(value, np.generic | np.ndarray)
        if isinstance(value, Tracer) and kind is not Kind.REAL and value.node in self.known:
            value = self.concretise(self.lift(value))
        if isinstance(value, Tracer):
            node = self._on_host(self.lift(value), floats=kind is Kind.REAL)
            if not node.host:
                refuse(
                    f"{what} is an attribute, which cannot be an array, differentiated or mapped",
                    "make it an input of the op",
                )
            if kind is Kind.REAL or (kind is node.kind and kind.numeric):
                return self.types.as_real(node) if kind is Kind.REAL else node
            value = self.concretise(node) if node.kind is not Kind.REAL else 0.0
        value = binding.attribute_value(function.name, parameter, value)
        if kind is Kind.SEED or (kind is Kind.INT and value is not None):
            return self._constant(parameter.name, value, kind)  # such as an optimiser's step
        return meta.literal(value, kind) if isinstance(value, str | tuple) else self.lift(value)

    def graph(self, name: str, results: Sequence[Node]) -> Graph:
        results = self.types.results(results)
        results = self.rewrite(results, Pruner(results, self.example))
        names = ["y"] if len(results) == 1 else [f"y{at}" for at in range(len(results))]
        outputs = tuple(Output(self._namer(each), node) for each, node in zip(names, results))
        checks, seeds = tuple(self._checks), tuple(self.fresh_seeds)
        return Graph(name, tuple(self.feeds), seeds, outputs, checks, self.names)
