"""From the arguments of one call to a graph: what a trace assumes of them, and their stand-ins."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opgen.caching import Memo
from opgen.callers import is_users
from opgen.errors import OverCapacity
from opgen.ir import dtypes
from opgen.ir.graph import Graph
from opgen.ir.node import Node
from opgen.runtime.function import Function
from opgen.runtime.op import op_of
from opgen.transforms import trees
from opgen.transforms.diagnostics import (
    TraceError,
    blame_jax,
    is_users_own,
    refuse_leak,
    users_line,
)
from opgen.transforms.numpy_code.tracers import ArrayTracer
from opgen.transforms.trace import Feed, Origin, Pin, Trace, describe, is_array
from opgen.transforms.tracer import Tracer, home_of

Body = Callable[[Trace, tuple[Any, ...], dict[str, Any]], Any]

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, type)

_AS_NUMPY = (
    "the function could be traced only with stand-ins that have NumPy's methods and fail every "
    "test of their type, so it may have taken another branch. With true ones"
)

_CAUGHT = "the function caught an error that a plain call would not have raised"

_functions = Memo[Function]()


def _function(graph: Graph) -> Function:
    """One Function for each distinct graph, however often it is traced."""
    key = graph.name, graph.parameters, graph.seeds, graph.outputs, graph.checks
    return _functions.get(key, lambda: Function(graph, prefix="fused"))


def _kind(leaf: Any) -> object:
    """What a trace assumes of an argument. None: nothing can be assumed."""
    if type(leaf) is np.ndarray and (name := dtypes.name_of(leaf.dtype)):
        return leaf.ndim, name
    if type(leaf) is list:
        return list, _kind(np.asarray(leaf))
    if isinstance(leaf, Tracer):
        refuse_leak()
    if is_array(leaf):
        shape, dtype = describe(leaf)
        return len(shape), dtype, type(leaf), home_of([leaf])
    if isinstance(leaf, float):
        return float
    of_torch = type(leaf).__module__ == "torch" and type(leaf).__name__ in ("dtype", "device")
    return (type(leaf), leaf) if isinstance(leaf, _PLAIN) or of_torch or op_of(leaf) else None


@cache
def _ambient() -> Callable[[], Hashable]:
    from opgen.transforms.pytorch.calls import ambient

    return ambient


def torch_settings() -> Hashable:
    return _ambient()()


class Arguments:
    """Those of one call. A trace serves other calls with the same `key`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given, self.structure = trees.flatten((args, kwargs))
        self.leaves = [np.asarray(leaf) if type(leaf) is list else leaf for leaf in self.given]
        kinds = tuple(map(_kind, self.given))
        self.key: Hashable = self.structure, kinds, "torch" in sys.modules and torch_settings()
        # Objects of which nothing can be assumed. `key` does not tell them apart.
        self.unknown = [leaf for leaf, kind in zip(self.leaves, kinds) if kind is None]
        if keys := tuple(self.structure.all_keys()):
            self.unknown += [key for key in trees.flatten(keys)[0] if _kind(key) is None]

    def known(self) -> dict[int, Any]:
        """NumPy's ints and bools, and lists of ints: arrays, unless their values are needed."""
        return {
            at: np.asarray(leaf).tolist()
            for at, leaf in enumerate(self.given)
            if (isinstance(leaf, np.generic) or type(leaf) is list)
            and np.asarray(leaf).dtype.kind in "biu"
        }

    def values(self, pins: Iterable[Pin]) -> Hashable:
        """Only those that a trace depends on: `int` ties torch.compile's code to a size."""
        return tuple(
            repr(np.asarray(self.leaves[at]).tolist())
            if axis is None
            else int(describe(self.leaves[at])[0][axis])
            for at, axis in pins
        )


class Recording(NamedTuple):
    function: Function
    feeds: list[Feed]
    backend: str | None
    structure: trees.Structure
    fixed: list[Any]  # for each leaf of the result: itself, or `...` for the graph's next output
    contiguous: bool  # its tensors must be, where kernels would lay them out like their inputs


def stand_in(trace: Trace, node: Node, value: Any) -> Tracer:
    """The tracer that a function gets in place of its argument `value`."""
    home = home_of([value])
    if isinstance(home, type):
        home = value.stands_for() if isinstance(value, ArrayTracer) else type(value)
        is_number = value.node.host if isinstance(value, Tracer) else home in (int, float)
        home = np.float64 if is_number else home
    tracer = trace.wrap(node, home)
    tracer.memory.outside = True
    if not isinstance(home, type) and not isinstance(value, Tracer):
        vars(tracer)["example"] = value
    return tracer


def record(
    trace: Trace, body: Body, name: str, parameters: Sequence[str], call: Arguments
) -> Recording:
    """Runs `body` on stand-ins. `parameters` names the function's positional arguments.

    Code may be written for tracers that all have NumPy's methods, as in `x.max(-1) / x.size` on a
    tensor. Where faithful tracers fail, it gets a second run on those.
    """
    try:
        return _run(trace, body, name, parameters, call)
    except Exception as problem:
        if is_users_own(problem) or isinstance(problem, OverCapacity):
            raise
        # If opgen refused a step, the plain function may take it, and mean something else.
        doubtful = isinstance(problem, TraceError) and not trace.gave_pair
        trace.start(faithful=False)
        try:
            recording = _run(trace, body, name, parameters, call)
        except Exception:
            blame_jax(problem)
            raise problem from problem.__cause__
        if doubtful or trace.tests_types:
            place = getattr(problem, "place", None) or users_line()
            trace.warnings[place] = f"{_AS_NUMPY}: {problem}"
        return recording


def _contents(value: Any) -> object:
    if not is_array(value):
        return repr(value)
    return describe(value), value.tobytes() if isinstance(value, np.ndarray) else id(value)


def outline(body: Body, parameters: Sequence[str], args: Any, kwargs: Any) -> object:
    """Equal for two runs only if code that keeps the first one's graph may stand for the second.

    Tensors are told apart by `id`, so the caller must keep the first run's alive.
    """
    trace, call = Trace({}, lifts=False), Arguments(args, kwargs)
    try:
        function, feeds, *others = record(trace, body, "", parameters, call)
    except Exception:  # the call itself will raise it
        return object()
    values = [(source, _contents(what)) for source, what in feeds]
    return function, values, trace.pins, others


def _run(
    trace: Trace, body: Body, name: str, parameters: Sequence[str], call: Arguments
) -> Recording:
    positional, keywords = call.structure.parts
    labels = [*parameters[: len(positional.parts)], *["argument"] * len(positional.parts)]
    names = positional.spread(labels[: len(positional.parts)], "")
    names += keywords.spread({key: key for key in keywords.keys}, "")
    known = call.known()

    def traced(at: int, leaf: Any) -> Any:
        feed = Feed(Origin.ARGUMENT, at)
        label = names[at] if names[at].isidentifier() else "argument"
        if is_array(leaf):
            node = trace.array(label, leaf, feed)
            if at in known:
                trace.known[node] = known[at]
            return stand_in(trace, node, call.given[at])
        return (
            trace.wrap(trace.number(label, leaf, feed), float) if isinstance(leaf, float) else leaf
        )

    with trace.running():
        args, kwargs = call.structure.build(map(traced, range(len(names)), call.leaves))
        results, shape = trees.flatten(
            trace.call(lambda *both: body(trace, *both), (args, kwargs), {})
        )
        fixed = [leaf if leaf is None or isinstance(leaf, str) else ... for leaf in results]
        nodes = [trace.lift(leaf) for leaf, kept in zip(results, fixed) if kept is ...]
    function = _function(trace.graph(name, nodes))
    for problem in trace.refusals:
        if problem.place and problem.__traceback__ and is_users(problem.__traceback__.tb_frame):
            trace.warnings[problem.place] = f"{_CAUGHT}: {problem}"
    call.values(trace.pins)  # compiled code must check these even if the trace is not kept
    contiguous = "torch" in sys.modules and trace.torch.contiguous
    return Recording(function, list(trace.feeds.values()), trace.backend, shape, fixed, contiguous)
