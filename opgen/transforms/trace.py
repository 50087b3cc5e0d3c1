"""One run of a Python function on tracers, and the graph that it leaves."""

from __future__ import annotations

import enum
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opgen import bridges
from opgen.ir import build, derive, dtypes, meta
from opgen.ir.evaluate import Evaluator
from opgen.ir.graph import Check, Graph, Output
from opgen.ir.node import Kind, Node, ancestors, arrays
from opgen.ir.rewrite import Inliner, Rewriter, Stripper
from opgen.ir.shapes import ShapeError
from opgen.plan.call import array_type
from opgen.plan.naming import Namer
from opgen.runtime import backends, binding, device_arrays
from opgen.runtime.binding import Parameter
from opgen.runtime.function import Function, intercepted
from opgen.runtime.seeds import Seeds
from opgen.transforms import trees
from opgen.transforms.diagnostics import Place, refuse, refuse_leak, users_line
from opgen.transforms.numpy_tracers import ArrayTracer, NumberTracer
from opgen.transforms.tracer import Home, Level, Tracer, home_of

if TYPE_CHECKING:
    from opgen.transforms.pytorch.calls import Calls

_MADE_ARRAY = "it makes an array of its own"
_CONTAINER = (
    "the traced function changes a list or a dict that it was given, but only a copy; "
    "return the new values instead"
)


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
        self.start(faithful=True)

    def start(self, faithful: bool) -> None:
        """Forgets any earlier run. Unless `faithful`, every tracer has NumPy's methods."""
        self.faithful = faithful
        self.backend: str | None = None  # as named inside the function
        self._namer, self._evaluate = Namer(), Evaluator({})
        self._captured: dict[int, tuple[Any, Node, Any]] = {}  # with a NumPy array's elements
        self._torch: Calls | None = None
        self._checks: dict[Check, None] = {}
        self._calls = Counter[str]()
        self._lifted: dict[tuple[Kind, str], Node] = {}
        self._slots = 0
        self.examples: dict[Node, Any] = {}  # each array input's value in the traced call
        self.feeds: dict[Node, Feed] = {}
        self.names: dict[Node, str] = {}
        self.known: dict[Node, Any] = {}  # array arguments that may serve as axes, flags or seeds
        self.fresh_seeds: list[Node] = []
        self.streams: list[Node] = []  # seeds of the calls so far, whose draws `vmap` may spread
        self.level = self.outermost = Level(self)
        self.mapping = 0  # how many `vmap`s are under way
        self.tests_types = False  # the function has asked `isinstance` about a tracer
        self.gave_pair = False  # a tensor's `max` or `min` has given values and positions
        self.needs_sizes = False  # the graph holds for the traced sizes and `known` values only
        self.fleeting: str | None = None  # why the graph holds for this call only
        self.made_scalars = False  # it took NumPy scalars, which may be constants or not
        self.warnings: dict[Place, str] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with intercepted(self), self.torch if "torch" in sys.modules else nullcontext():
                yield
        finally:
            self.outermost.closed = True

    @property
    def torch(self) -> Calls:
        if self._torch is None:
            from opgen.transforms.pytorch.calls import Calls

            self._torch = Calls(self)
        return self._torch

    def differentiating(self) -> AbstractContextManager[None]:
        return self._torch.differentiating() if self._torch else nullcontext()

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer, self.level = self.level, Level(self)
        try:
            yield
        finally:
            self.level.closed, self.level = True, outer

    def wrap(self, node: Node, home: Home) -> Tracer:
        if node.host and self.faithful:
            return NumberTracer(node, self.level, float)
        if isinstance(home, type):
            return ArrayTracer(node, self.level, home)
        return self.torch.wrap(node, home)

    def call(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `f` with containers that are copies of the caller's."""
        before, structure = trees.flatten((args, kwargs))
        result = f(*args, **kwargs)
        after, changed = trees.flatten((args, kwargs))
        if changed != structure or any(map(operator.is_not, before, after)):
            self.warnings[users_line()] = _CONTAINER
        return result

    def slot(self, kind: Kind, shape: Node, dtype: Node) -> Node:
        self._slots += 1
        return build.slot(f"argument {self._slots}", kind, shape, dtype)

    def array(self, name: str, value: Any, feed: Feed) -> Node:
        shape, dtype = describe(value)
        node = build.array_input(self._namer(name), dtypes.KINDS[dtype])
        self._evaluate.bind(node, array_type((tuple(map(bridges.example_size, shape)), dtype)))
        self.feeds[node], self.examples[node] = feed, value
        return node

    def number(self, name: str, value: Any, feed: Feed, kind: Kind = Kind.REAL) -> Node:
        node = meta.attribute(self._namer(name), kind)
        self._evaluate.bind(node, value)
        self.feeds[node] = feed
        return node

    def constant(self, name: str, value: Any, kind: Kind) -> Node:
        """A number that is fixed for this trace, but reaches the kernel as an argument."""
        return self.number(name, value, Feed(Origin.CONSTANT, value), kind)

    def _lifted_number(self, value: float, kind: Kind) -> Node:
        """Equal numbers share a node, as literals do, so that the same rewrites apply."""
        key = kind, repr(value)
        if key not in self._lifted:
            self._lifted[key] = self.constant("constant", value, kind)
        return self._lifted[key]

    def lift(self, value: Any) -> Node:
        """The node for anything that the function computes with."""
        if isinstance(value, Tracer):
            if value.trace is not self:
                refuse_leak()
            return value.read()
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
            node = self._lifted_number(number, dtypes.KINDS[dtype])
            return build.typed(node, meta.dtype(dtype))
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
        if isinstance(home_of([value]), type):
            return self.capture(value)
        return self.torch.real.stand_in(value).read()

    def capture(self, value: Any, constant: bool = False) -> Node:
        """The input for an array that is no argument. A `constant` is the same in every call."""
        self._notice_change(value)
        if id(value) not in self._captured:
            at = self._closed_over.get(id(value))
            if at is None and not constant:
                self.fleeting = self.fleeting or _MADE_ARRAY
            feed = Feed(Origin.CONSTANT, value) if at is None else Feed(Origin.CLOSED_OVER, at)
            copy = value.copy("K") if isinstance(value, np.ndarray) else None
            self._captured[id(value)] = value, self.array("captured", value, feed), copy
        return self._captured[id(value)][1]

    def _notice_change(self, value: Any) -> None:
        copy = self._captured[id(value)][2] if id(value) in self._captured else None
        if copy is not None and (copy.shape != value.shape or copy.tobytes() != value.tobytes()):
            self.release(value, copy)

    def release(self, value: Any, copy: Any) -> None:
        """The function changes an array after using it, so the graph must read this copy."""
        self.feeds[self._captured.pop(id(value))[1]] = Feed(Origin.CONSTANT, copy)
        self.fleeting = "it changes an array that it closes over"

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
        return self.pin(node)

    def pin(self, node: Node | None) -> Any:
        """A host node's value, to which this ties the graph. None ties it to every size."""
        self.needs_sizes = True
        if node is None:
            return None
        if node.kind.numeric and any(map(self._varies, ancestors([node]))):
            self.fleeting = "PyTorch needs the value of a float argument"
        return self.example(node)

    def as_number(self, node: Node) -> Node:
        return self._on_host(node, floats=True)

    def _is_scalar(self, node: Node) -> bool:
        value = self.examples.get(node)
        return isinstance(value, np.ndarray | np.generic) and not value.ndim

    def _on_host(self, node: Node, floats: bool) -> Node:
        """An expression of NumPy scalar arguments, as one of numbers. Any other stays as it is."""
        sources = [each for each in arrays([node]) if each.op in ("input", "slot")]
        if not sources or not all(
            self._is_scalar(each) and (each in self.known or (floats and each.kind is Kind.REAL))
            for each in sources
        ):
            return node
        numbers = {
            each: meta.const(self.concretise(each))
            if each in self.known
            else self.number(each.param[0], float(self.examples[each]), self.feeds[each])
            for each in sources
        }
        return Stripper()(Rewriter(numbers)(node))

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
        home = home_of(arguments)
        return [
            self._result(output.value, home) if there else None
            for output, there in zip(graph.outputs, present)
        ]

    def _result(self, node: Node, home: Home) -> Tracer:
        """An op returns arrays, so a call on Python numbers alone gives float64."""
        if node.kind is Kind.REAL and self.example(node.dtype) is None:
            node = build.typed(node, meta.dtype("float64"))
        return self.wrap(node, home)

    def draw(self, shape: Node) -> Node:
        """Uniform numbers, from a seed of their own."""
        seed = meta.attribute(self._namer("seed"), Kind.SEED)
        self.fresh_seeds.append(seed)
        self.streams.append(seed)
        return build.uniform(seed, shape, 0)

    def _seeds(self, function: Function, seed: Any, arguments: Mapping[Node, Node]) -> list[Node]:
        count = len(function.graph.seeds)
        if seed is None and not function.redraws:
            nodes = [meta.attribute(self._namer("seed"), Kind.SEED) for _ in range(count)]
            self.fresh_seeds += nodes
        else:
            if isinstance(seed, Tracer) and (seed := self.concretise(self.lift(seed))) is None:
                refuse("a seed cannot be traced", "pass it as a Python int")
            values = function.seeds(seed, seed is None and self._draws(function, arguments))
            nodes = [self.constant("seed", value, Kind.SEED) for value in values]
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
        if kind is Kind.REAL and node.kind is not kind and not node.host:
            real = build.convert(node, kind)
            if self.example(node.dtype) == "uint64":  # a formula reads it as int64
                real = build.formula("where(x < 0, x + wrap, x)", x=real, wrap=meta.const(2.0**64))
            return build.typed(real, meta.dtype("float64"))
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
                return build.convert(node, kind)
            value = self.concretise(node) if node.kind is not Kind.REAL else 0.0
        value = binding.attribute_value(function.name, parameter, value)
        if kind is Kind.SEED or (kind is Kind.INT and value is not None):
            return self.constant(parameter.name, value, kind)  # such as an optimiser's step
        return meta.literal(value, kind) if isinstance(value, str | tuple) else self.lift(value)

    def graph(self, name: str, results: Sequence[Node]) -> Graph:
        names = ["y"] if len(results) == 1 else [f"y{at}" for at in range(len(results))]
        outputs = tuple(Output(self._namer(each), node) for each, node in zip(names, results))
        checks, seeds = tuple(self._checks), tuple(self.fresh_seeds)
        if self._captured:
            shown = (node for check in checks for _, node in check.values)
            used = set(ancestors([*results, *shown, *(check.condition for check in checks)]))
            for value, node, _ in list(self._captured.values()):
                self._notice_change(value)
                if node not in used:  # such as a tensor that only Python has read
                    del self.feeds[node]
        return Graph(name, tuple(self.feeds), seeds, outputs, checks, self.names)
