"""A graph that can be called. Ops, their gradients and traced functions all run through this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from opgen import registry
from opgen.caching import Memo, cached_property
from opgen.codegen.code import Code, Generated
from opgen.ir import build, derive, dtypes, meta, statistics
from opgen.ir.graph import Graph, Output, Pullback
from opgen.ir.node import Node
from opgen.plan.call import Call
from opgen.plan.planner import Specialised
from opgen.plan.program import Program
from opgen.runtime import backends, binding, device_arrays, fast_path, habits, overlap
from opgen.runtime.binding import Habit, Parameter
from opgen.runtime.fast_path import FastPath, Learn, Trail
from opgen.runtime.request import Lender, Request
from opgen.runtime.seeds import Seeds, next_seed
from opgen.runtime.views import View

_SEEDLESS = 0  # stands in for a seed that no kernel reads
_NO_SEEDS = Seeds()


class Interceptor(Protocol):
    def __call__(
        self,
        function: Function,
        arguments: Sequence[Any],
        out: Any,
        backend: str | None,
        seed: Any,
    ) -> list[Any]:
        """Takes over a call: a trace, or the bridge to another library's arrays."""


tracing: ContextVar[Interceptor | None] = ContextVar("tracing", default=None)
# What takes a call's request in place of its back end, and never returns: see each.py.
rehearsing: ContextVar[Callable[..., None] | None] = ContextVar("rehearsing", default=None)


@contextmanager
def intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    """Sends this thread's calls of any op to `interceptor`, or with None lets them run."""
    token = tracing.set(interceptor)
    fast_path.suspensions.append(interceptor)
    try:
        yield
    finally:
        fast_path.suspensions.remove(interceptor)
        tracing.reset(token)


class Gradient(NamedTuple):
    function: Function
    wiring: Pullback

    def arguments(
        self,
        forward: Function,
        arguments: Sequence[Any],
        results: Sequence[Any],
        cotangents: Sequence[Any],
    ) -> list[Any]:
        """Its arguments, from a forward call's. The last two have an entry for each output."""
        wiring = self.wiring
        taken = {at: arguments[source] for at, source in wiring.saved_inputs.items()}
        taken |= {at: results[source] for at, source in wiring.saved_outputs.items()}
        taken |= {at: cotangents[source] for at, source in wiring.cotangents.items()}
        attributes = [value for each, value in zip(forward.parameters, arguments) if each.node.host]
        return [*(taken[at] for at in range(len(taken))), *attributes]


class Function:
    """`zeros` gives, for each cotangent's position, what None stands for there, if anything.

    A function that `redraws` repeats another call's draws, and so never picks its own seed.
    `autocast` makes the function that takes its place under `torch.autocast`.
    """

    def __init__(
        self,
        graph: Graph,
        described: Sequence[Parameter] = (),
        *,
        prefix: str = "",
        generated: Generated | None = None,
        zeros: Mapping[int, Node | None] | None = None,
        redraws: bool = False,
        gradient: Callable[[], Gradient | None] | None = None,
        autocast: Callable[[], Function] | None = None,
    ) -> None:
        self.graph, self.name, self.redraws = graph, graph.name, redraws
        declared = {each.node: each for each in described}
        self.parameters = [declared.get(n) or binding.plain_parameter(n) for n in graph.parameters]
        self.prefix, self.zeros = prefix or graph.name, zeros or {}
        self._generated, self._gradient, self._autocast = generated, gradient, autocast
        self._positions = {node: at for at, node in enumerate(graph.parameters)}
        self._calls, self._specialised = Memo[Call](), Memo[Specialised]()
        self._executables, self._variants = Memo[Any](), Memo[Function]()
        self._gradients = Memo[Gradient]()
        self._at_risk = [(at, each) for at, each in enumerate(self.parameters) if each.habit]
        keyed = [each.node for _, each in self._at_risk if each.habit is Habit.SHAPE]
        self.entry = FastPath(self._enter, graph.parameters, keyed)

    @cached_property
    def autocast(self) -> Function:
        """What to call in its place while autocast is on. For most functions, that is itself."""
        return self._autocast() if self._autocast else self

    @cached_property
    def program(self) -> Program:
        return Program(self.graph, self.prefix)

    @cached_property
    def code(self) -> Code:
        return Code(self.program, self._generated)

    @cached_property
    def reduces(self) -> bool:
        """Whether a call may have statistics to keep for its gradient: see `keeper.py`."""
        return any(node.op in statistics.KINDS for node in self.program.nodes)

    def gradient_for(self, wanted: Sequence[bool]) -> Gradient | None:
        """The gradient for the wanted parameters. None for an op that has none."""
        if self._gradient:
            if (whole := self._gradient()) is None:
                return None
            function, wiring = whole
            return Gradient(function.only([wanted[at] for at in wiring.targets]), wiring)

        def make() -> Gradient:
            wiring = derive.pullback(self.graph, wanted)
            zeros = dict.fromkeys(wiring.cotangents, meta.ZERO)
            prefix = f"{self.prefix}_grad"
            function = Function(
                wiring.graph, self.parameters, prefix=prefix, zeros=zeros, redraws=True
            )
            return Gradient(function, wiring)

        return self._gradients.get(tuple(wanted), make)

    def derived(self, key: Any, make: Callable[[], Graph]) -> Function:
        """A function of a graph made from this one's, cached under `key`."""
        return self._variants.get(
            key,
            lambda: Function(
                make(), self.parameters, prefix=self.prefix, zeros=self.zeros, redraws=self.redraws
            ),
        )

    def only(self, wanted: Sequence[bool]) -> Function:
        """The function that computes the wanted outputs, and gives None for the others."""
        if all(wanted):
            return self
        return self.derived(tuple(wanted), lambda: derive.restricted(self.graph, {}, wanted))

    def without_zeros(self, arguments: Sequence[Any]) -> Function:
        """The variant that has the cotangents given as None built in."""
        missing = {at: zero for at, zero in self.zeros.items() if arguments[at] is None}
        if not missing:
            return self
        known = {at: zero for at, zero in missing.items() if zero}
        for at in missing.keys() - known.keys():
            name = self.parameters[at].name
            raise TypeError(f"{self.name}: `{name}` cannot be None: it gives the gradient's shape")

        def make() -> Function:
            graph = derive.restricted(self.graph, known, None)
            return Function(graph, self.parameters, prefix=self.prefix, redraws=self.redraws)

        return self._variants.get(("zeros", *known), make)

    def _enter(self, *args: Any) -> Any:
        """A public call, as a generated module makes it."""
        *arguments, out, backend, seed = args
        results = self.run(arguments, out, backend, seed, learn=partial(self.learn, args))
        return results[0] if len(results) == 1 else tuple(results)

    def learn(
        self, args: Sequence[Any], way: Trail | Callable[..., Any], direct: bool = False
    ) -> None:
        """Teaches `entry` the call that has these arguments."""
        if not isinstance(way, Trail):
            return self.entry.remember(args, way)
        outputs = 0 if len(self.graph.outputs) == 1 else range(len(self.graph.outputs))
        self.entry.learn(args, way, self._positions, outputs, not self.redraws, direct)

    def call(
        self, arguments: Sequence[Any], out: Any, backend: str | None, seed: Any
    ) -> Sequence[Any]:
        """`run`, through the fast path."""
        found = self.entry.call(*arguments, out, backend, seed)
        return found if type(found) is tuple else (found,)

    def run(
        self,
        arguments: Sequence[Any],
        out: Any = None,
        backend: str | None = None,
        seed: Any = None,
        *,
        learn: Learn | None = None,
        lender: Lender | None = None,
    ) -> list[Any]:
        """One result for each output.

        `seed` is None, an int, or `Seeds`. `learn` is told how the call ran. A call that has a
        `lender` belongs to that library already, and no other may take it over.
        """
        function = self.without_zeros(arguments) if self.zeros else self
        if trace := tracing.get():
            return trace(function, arguments, out, backend, seed)
        for at, parameter in self._at_risk:
            value = habits.warn_if_misread(self.name, parameter, arguments[at], arguments[0])
            if value is not arguments[at]:  # a route would answer the next such call in silence
                arguments, learn = [*arguments[:at], value, *arguments[at + 1 :]], None
        if not lender and (interceptor := registry.interceptor_of(arguments, out, seed)):
            results: list[Any] = interceptor(function, arguments, out, backend, seed, learn)
            return results
        return function.execute(arguments, out, backend, seed, learn, lender)

    def execute(
        self,
        arguments: Sequence[Any],
        out: Any = None,
        backend: str | None = None,
        seed: Any = None,
        learn: Learn | None = None,
        lender: Lender | None = None,
    ) -> list[Any]:
        """`run`, for host and device arrays only, with no cotangent None."""
        signatures, arrays, on_device = self.bind(arguments)
        call, specialised = self.prepare(signatures)
        targets = overlap.unpack(self.name, out, len(self.graph.outputs))
        if out is not None:
            targets = [device_arrays.read(each) or each for each in targets]
            on_device = on_device or any(type(each) is View for each in targets)
        backend = backends.choose(self.name, backend, on_device)
        drawn = self.seeds(seed, specialised.draws)
        seeds = dict(zip(self.graph.seeds, drawn)) if drawn else {}
        request = Request(
            call, specialised, self.code, arrays, targets, seeds, self._executables, _copy, lender
        )
        if rehearse := rehearsing.get():
            rehearse(request, backend, learn)
        results, trail = backends.run(request, backend)
        if learn and trail:
            learn(trail)
        return results

    def seeds(self, seed: Any, draws: bool = True) -> Seeds:
        """The seed of each stream, from what the caller gave."""
        if isinstance(seed, Seeds):
            return seed
        if seed is None and not self.graph.seeds:
            return _NO_SEEDS
        if seed is not None:
            return Seeds([binding.seed_value(self.name, seed)] * len(self.graph.seeds))
        if self.redraws and draws and self.graph.seeds:
            raise TypeError(
                f"{self.name} draws the forward's random numbers again: give both the same `seed=`"
            )
        return Seeds(_SEEDLESS if self.redraws else next_seed() for _ in self.graph.seeds)

    def bind(
        self, arguments: Sequence[Any], parameters: Sequence[Parameter] = ()
    ) -> tuple[list[Any], dict[Node, Any], bool]:
        """Each argument's signature, the arrays or their `View`s, and whether any is a `View`."""
        signatures, arrays, on_device = [], {}, False
        for parameter, value in zip(parameters or self.parameters, arguments):
            node = parameter.node
            if node.host:
                value = binding.given_attribute(self.name, parameter, value)
            elif value is None and (parameter.optional or node in self.graph.built_in):
                pass
            elif binding.is_python_number(value):
                value = binding.scalar_value(self.name, parameter, value)
            else:
                view: Any = None if type(value) is np.ndarray else device_arrays.read(value)
                if view:
                    binding.check_dtype(
                        self.name, parameter, dtypes.name_of(view.dtype), view.dtype
                    )
                    on_device = True
                else:
                    view = binding.host_array(self.name, parameter, value)
                arrays[node] = view
                value = view.shape, dtypes.name_of(view.dtype)
            signatures.append(value)
        return signatures, arrays, on_device

    def prepare(self, signatures: Sequence[Any]) -> tuple[Call, Specialised]:
        """Checks a call and finds its outputs' types, without any data.

        An array's signature is `(shape, dtype name)`; any other argument is its own.
        """
        key = tuple([each or repr(each) for each in signatures])  # 0.0 == -0.0
        call = self._calls.get(key, lambda: Call(self.name, self.program, signatures))
        return call, self._specialised.get(call.structure, call.specialise)


@cache
def copier(dtype: str) -> Function:
    """The identity, which copies an array on whatever device it is."""
    kind = dtypes.KINDS[dtype]
    x = build.array_input("x", kind)
    return Function(Graph("copy", (x,), (), (Output("y", x),), (), {}))


def _copy(source: View, target: View) -> None:
    if source.dtype.name in dtypes.FLOAT8:  # as floats, infinities would saturate
        source, target = (each._replace(dtype=np.dtype(np.uint8)) for each in (source, target))
    copier(source.dtype.name).execute([source], (target,))
