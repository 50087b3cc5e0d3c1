"""One run of a Python function on tracers, and the graph that it leaves."""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opgen import bridges
from opgen.errors import OverCapacity
from opgen.ir import build, capacity, dtypes, integers, meta
from opgen.ir.evaluate import Evaluator
from opgen.ir.graph import Check, Graph, Output
from opgen.ir.node import Kind, Node, ancestors, arrays, walk
from opgen.ir.rewrite import Rewriter, Stripper
from opgen.ir.shapes import ShapeError
from opgen.plan.call import array_type
from opgen.plan.naming import Namer
from opgen.runtime import backends, binding, device_arrays
from opgen.runtime.function import Function, intercepted
from opgen.transforms import trees
from opgen.transforms.dependence import Axis, causes
from opgen.transforms.diagnostics import SourceLine, TraceError, refuse, refuse_leak, users_line
from opgen.transforms.numpy_code.pruning import Pruner
from opgen.transforms.numpy_code.tracers import ArrayTracer, NumberTracer, SizeTracer
from opgen.transforms.numpy_code.value_types import NumpyTypes
from opgen.transforms.op_calls import OpCalls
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


class Pin(NamedTuple):
    """What Python has read of a leaf of the arguments: the size of an axis, or else its value."""

    leaf: int
    axis: int | None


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
    if not isinstance(dtype, np.dtype) and str(dtype).startswith("key<"):  # JAX's, for `seed=`
        return tuple(value.shape), "uint32"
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
        self.callers_backend: str | None = None  # as named by the call that is traced
        self.start(faithful=True)

    def start(self, faithful: bool) -> None:
        """Forgets any earlier run. Unless `faithful`, every tracer has NumPy's methods."""
        self.faithful = faithful
        self.backend: str | None = None  # as named inside the function
        self._namer, self._evaluate = Namer(), Evaluator({})
        self._captured: dict[int, tuple[Any, Node, Any]] = {}  # with a NumPy array's bytes
        self._torch: Calls | None = None
        self._checks: dict[Check, None] = {}
        self._inliner = OpCalls(self)
        self._lifted: dict[tuple[Kind, str], Node] = {}
        self._slots = 0
        self._of_jax: set[Node] = set()  # see `jax_number`
        self.examples: dict[Node, Any] = {}  # each array input's value in the traced call
        self.feeds: dict[Node, Feed] = {}
        self.names: dict[Node, str] = {}
        self.known: dict[Node, Any] = {}  # array arguments that may serve as axes, flags or seeds
        self.fresh_seeds: list[Node] = []
        self.streams: list[Node] = []  # seeds of the calls so far, whose draws `vmap` may spread
        self.level = Level(self)
        self.mapping = 0  # how many `vmap`s are under way
        self._order = 0  # and how many derivatives
        self.tests_types = False  # the function has asked `isinstance` about a tracer
        self.gave_pair = False  # a tensor's `max` or `min` has given values and positions
        self.pins: set[Pin] = set()  # the graph holds only where these are as in the traced call
        self._axes: dict[Axis, Pin] = {}  # of the arguments
        self.fleeting: str | None = None  # why the graph holds for this call only
        self.unwatched: str | None = None  # likewise, unless what it closes over is frozen
        self.warnings: dict[SourceLine, str] = {}
        self.refusals: list[TraceError] = []  # which the function may have caught
        self.types = NumpyTypes(self)

    @contextmanager
    def running(self) -> Iterator[None]:
        torch = self.torch if "torch" in sys.modules else nullcontext()
        with intercepted(self), torch, self.nested():
            yield

    @property
    def torch(self) -> Calls:
        if self._torch is None:
            from opgen.transforms.pytorch.calls import Calls

            self._torch = Calls(self)
        return self._torch

    def require_differentiable(self, outputs: Sequence[Node]) -> None:
        """Refuses early what a compiler's limits would refuse after a longer wait."""
        try:
            capacity.require_differentiable(outputs)
        except OverCapacity:
            if backends.compiles(self.backend or self.callers_backend):
                raise

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        self._order = capacity.next_order(self._order)
        try:
            with self._torch.differentiating() if self._torch else nullcontext():
                yield
        finally:
            self._order -= 1

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer, self.level = self.level, Level(self)
        try:
            yield
        finally:
            self.level.closed, self.level = True, outer

    def wrap(self, node: Node, home: Home) -> Tracer:
        if node.host and self.faithful:
            return (SizeTracer if node.kind is Kind.INT else NumberTracer)(node, self.level, float)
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
        for axis in range(len(shape)) if feed.source is Origin.ARGUMENT else ():
            self._axes[Axis(node.shape, axis - len(shape))] = Pin(feed.what, axis)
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
            _, dtype = describe(value)
            number = float(value) if dtype in dtypes.ALL_FLOATS else value.item()
            number = integers.wrapped(int(number)) if dtype == "uint64" else number
            return self.types.numpy_scalar(self._lifted_number(number, dtypes.KINDS[dtype]), dtype)
        if isinstance(value, list | tuple):
            leaves = _elements(value)
            if any(isinstance(leaf, Tracer) and not leaf.node.host for leaf in leaves):
                refuse("a sequence of traced arrays is not an array", "use np.concatenate")
            if any(isinstance(leaf, np.ndarray) for leaf in leaves):
                self.unwatched = _MADE_ARRAY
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
                self.unwatched = self.unwatched or _MADE_ARRAY
            feed = Feed(Origin.CONSTANT, value) if at is None else Feed(Origin.CLOSED_OVER, at)
            copy = value.tobytes() if isinstance(value, np.ndarray) else None
            self._captured[id(value)] = value, self.array("captured", value, feed), copy
        return self._captured[id(value)][1]

    def _notice_change(self, value: Any) -> None:
        copy = self._captured[id(value)][2] if id(value) in self._captured else None
        if copy is not None and copy != value.tobytes():
            self.release(value, np.frombuffer(bytearray(copy), value.dtype).reshape(value.shape))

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
            self.pins.add(Pin(self.feeds[node].what, None))
            return self.known[node]
        node = self._on_host(node, floats=False)
        if not node.host or any(map(self._varies, ancestors([node]))):
            return None
        return self.pin(node)

    def pin(self, node: Node | None) -> Any:
        """A host node's value, to which this ties the graph. None ties it to every size."""
        if node is None:
            self.pins.update(self._axes.values())
            return None
        value = self.example(node)
        for each in causes(node, self._evaluate):
            if each is None:
                self.pin(None)
            elif isinstance(each, Axis):
                if pin := self._axes.get(each):
                    self.pins.add(pin)
            elif each in self._of_jax:
                refuse("the value of a JAX array is needed while tracing", "pass a Python number")
            elif self._varies(each) and self.feeds[each].source is Origin.ARGUMENT:
                self.pins.add(Pin(self.feeds[each].what, None))
        return value

    def elements(self, node: Node) -> Any:
        """Those of an array that follows from NumPy arguments alone. None for any other.

        The graph then holds for this call only.
        """
        used = ancestors([node])
        given = [each for each in used if each.op in ("input", "attr")]
        if any(each.op in ("slot", "uniform") for each in used) or not all(
            each.host or (self.feeds[each].source is Origin.ARGUMENT and self._is_numpy(each))
            for each in given
        ):
            return None
        self.fleeting = "NumPy reads its ints; pass an array that they index as an argument"
        graph = Graph("elements", tuple(given), (), (Output("y", node),), (), {})
        values = [self.example(each) if each.host else self.examples[each] for each in given]
        with intercepted(None):
            return Function(graph, prefix="fused").run(values, None, "numpy")[0]

    def as_number(self, node: Node) -> Node:
        sources = [each for each in arrays([node]) if each.op in ("input", "slot")]
        numbers = {
            each: number
            for each in sources
            if each.kind is not Kind.BOOL and not self.example(each.shape)
            if (number := self.jax_number(each, each.kind))
        }
        return self._on_host(Stripper()(Rewriter(numbers)(node)) if numbers else node, floats=True)

    def jax_number(self, node: Node, kind: Kind) -> Node | None:
        """The attribute or seed that each call takes from this input, if that is a JAX array.

        JAX may be tracing it, so its example is made up, and nothing may be pinned to that.
        """
        if not bridges.is_jax_array(self.examples.get(node)):
            return None
        number = self.number(node.param[0], 1.0 if kind is Kind.REAL else 1, self.feeds[node], kind)
        self._of_jax.add(number)
        return number

    def _is_numpy(self, node: Node) -> bool:
        return isinstance(self.examples.get(node), np.ndarray | np.generic)

    def _is_scalar(self, node: Node) -> bool:
        return self._is_numpy(node) and not self.examples[node].ndim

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

    def fixed(self, node: Node) -> bool:
        """Whether a host number has the same value in every call that this trace serves."""
        parts = walk([node], lambda each: [arg for arg in each.args if arg.kind.numeric])
        return not any(each.op == "size" or self._varies(each) for each in parts)

    def _varies(self, node: Node) -> bool:
        feed = self.feeds.get(node)
        constant = feed and feed.source is Origin.CONSTANT and node not in self._of_jax
        return node.op == "attr" and not constant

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
        home = home_of(arguments)
        if not isinstance(home, type) and self.torch.autocasts(home):
            function = function.autocast
        nodes = self._inliner.results(function, arguments, seed)
        return [node and self.wrap(node, home) for node in nodes]

    def fresh_seed(self) -> Node:
        """One that each call draws anew."""
        self.fresh_seeds.append(meta.attribute(self._namer("seed"), Kind.SEED))
        self.streams.append(self.fresh_seeds[-1])
        return self.fresh_seeds[-1]

    def graph(self, name: str, results: Sequence[Node]) -> Graph:
        results = self.types.results(results)
        results = self.rewrite(results, Pruner(results, self.example))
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
