"""Turns an op and its arguments into cases: the same work, as each contender would do it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

import opgen
from opgen.ir import dtypes
from opgen.language import library
from opgen.language.operation import Operation
from opgen.runtime import loaded
from opgen.runtime.function import Function
from opgen.runtime.op import Op
from opgen.tools.bench.agreement import flatten
from opgen.tools.bench.devices import Host
from opgen.tools.bench.forms import Absent, Form
from opgen.tools.bench.formula import translate
from opgen.tools.bench.peers import Peer
from opgen.tools.bench.resolved import Resolved
from opgen.tools.bench.timing import Thunk

DIRECTIONS = ("forward", "backward")
SEED = 1


class Entry(NamedTuple):
    """A peer's way to do a case."""

    call: Thunk
    source: str = ""  # of the formula; empty for the peer's own form
    # Of a backward: whether it reads something from its forward that opgen's is not given.
    given_more: bool = False
    keeping: Thunk | None = None  # the forward that makes that, unless the plain one does


class Case(NamedTuple):
    name: str
    direction: str
    dtype: str
    elements: int
    draws: bool
    # opgen's call, given a seed. None asks for the call as it is timed.
    ours: Callable[[int | None], Thunk]
    theirs: Callable[[Peer], Entry]
    reference: Thunk | None = None  # the `numpy` back end, with SEED
    held_bytes: int = 0  # of arrays that opgen's call reads without being given them
    unread_bytes: Callable[[], int] = int  # of those that it is given, such as a table's other rows
    forward: Case | None = None  # of a backward
    keeping: Thunk | None = None  # what opgen runs before that backward, if not the plain forward


def backward_entry(peer: Peer, form: Form, inputs: Sequence[Any], cotangent: Any) -> Entry:
    """`inputs` are the forward's. What the backward reads comes from the forward that is timed."""
    if form.keeping is None:
        return Entry(peer.bind(form.backward, [cotangent, *form.saved()]))
    keeping = peer.bind(form.keeping, inputs)
    results = flatten(keeping())
    call = peer.bind(form.backward, [cotangent, *form.saved(), *(results[1:] or results)])
    return Entry(call, given_more=True, keeping=None if form.keeping is form.forward else keeping)


@lru_cache(maxsize=6)
def _normal(count: int, stream: int) -> Any:
    return np.random.default_rng(stream).standard_normal(count, np.float32)


def random_array(shape: Sequence[int], dtype: str, stream: int = 0) -> Any:
    """Standard normal values. Equal arguments may share memory, so never write to it."""
    values = _normal(int(np.prod(shape)), stream)
    return values.astype(dtypes.to_numpy(dtype), copy=False).reshape(shape)


def _is_built_in(operation: Operation) -> bool:
    """By content: a user's op may have a built-in one's name."""
    ops = library.built_in()
    return operation.name in ops and repr(ops[operation.name]) == repr(operation)


class Workload:
    """`given` holds keyword arguments of the forward, on the host."""

    def __init__(
        self, operation: Operation, given: Mapping[str, Any], dtype: str, device: Host
    ) -> None:
        self.operation, self.dtype, self.device = operation, dtype, device
        self.built_in = _is_built_in(operation)
        self.public: Any = (
            getattr(opgen.ops, operation.name)
            if self.built_in
            else loaded.from_operation(operation)
        )
        self.op = Op(lambda: operation)
        self.given = dict(given)
        bound = operation.signature.bind(**given)
        bound.apply_defaults()
        self.values = dict(bound.arguments)
        if any(each.sets and each.name in given for each in operation.definition.attrs):
            self.values |= {name: None for name in operation.respelt if name not in given}
        self.attributes = {name: given[name] for name in operation.attrs if name in given}
        self.inputs = {name: self.values[name] for name in operation.inputs}
        self.draws = bool(operation.forward.seeds)
        self._placed: dict[int, Any] = {}
        forward = self.op.forward
        self._arguments = [self.values[node.param[0]] for node in forward.graph.parameters]
        self._outputs = forward.prepare(forward.bind(self._arguments)[0])[1].outputs
        self._cotangents: dict[int, Any] = {}

    def cases(self, name: str, elements: int, directions: Sequence[str]) -> Iterator[Case]:
        def case(direction: str, ours: Callable[..., Thunk], theirs: Callable[..., Entry]) -> Case:
            return Case(
                *(name, direction, self.dtype, elements, self.draws),
                partial(ours, self.device.backend),
                theirs,
                partial(_call, partial(ours, "numpy", SEED)),
                unread_bytes=partial(self._unread_bytes, direction),
            )

        forward = case("forward", self._forward, self._their_forward)
        for direction in directions:
            if direction == "forward":
                yield forward
            elif self.operation.differentiable:
                for at in self.operation.backward.cotangents.values():
                    shape, dtype = self._outputs[at] or ((), self.dtype)
                    self._cotangents[at] = random_array(shape, dtype, 100 + at)
                yield case(direction, self._backward, self._their_backward)._replace(
                    forward=forward
                )

    def _place(self, value: Any, backend: str) -> Any:
        if backend == "numpy" or not isinstance(value, np.ndarray):
            return value
        if id(value) not in self._placed:
            self._placed[id(value)] = self.device.put(value)
        return self._placed[id(value)]

    def _options(self, backend: str, seed: int | None) -> dict[str, Any]:
        seeded = {"seed": seed} if self.draws and seed is not None else {}
        return self.attributes | seeded | {"backend": backend}

    def _forward(self, backend: str, seed: int | None) -> Thunk:
        given = {n: self._place(v, backend) for n, v in self.given.items() if n in self.inputs}
        bound = self.operation.signature.bind(**given, **self.attributes)
        options = {k: v for k, v in self._options(backend, seed).items() if k not in self.values}
        return partial(self.public, *bound.args, **bound.kwargs, **options)

    def _gradient_inputs(self, backend: str, seed: int, on_host: bool = False) -> list[Any]:
        wiring, inputs = self.operation.backward, list(self.inputs.values())
        found = {at: inputs[source] for at, source in wiring.saved_inputs.items()}
        found |= {at: self._cotangents[source] for at, source in wiring.cotangents.items()}
        if not on_host:
            found = {at: self._place(value, backend) for at, value in found.items()}
        if wiring.saved_outputs:
            # The random stream is the same on every back end.
            results = (
                self.public(**self.given | self._options("cpu", seed))
                if on_host
                else self._forward(backend, seed)()
            )
            results = results if isinstance(results, tuple) else (results,)
            found |= {at: results[source] for at, source in wiring.saved_outputs.items()}
        return [found[at] for at in range(len(found))]

    def _backward(self, backend: str, seed: int | None) -> Thunk:
        seed = SEED if seed is None else seed
        inputs = self._gradient_inputs(backend, seed)
        return partial(self.public.grad, *inputs, **self._options(backend, seed))

    def _on_host(self, direction: str) -> tuple[Function, list[Any]]:
        if direction == "forward":
            return self.op.forward, self._arguments
        attributes = [self.values[name] for name in self.operation.attrs]
        return self.op.backward, [*self._gradient_inputs("cpu", SEED, on_host=True), *attributes]

    def _unread_bytes(self, direction: str) -> int:
        if not any(node.op in ("gather", "slice") for node in self.op.forward.program.nodes):
            return 0
        return Resolved(*self._on_host(direction), self.dtype).unread_bytes()

    def _form(self, peer: Peer) -> tuple[Form, list[Any]] | None:
        """The peer's own form and its forward's arguments, where it has one for this call."""
        make = peer.forms().get(self.operation.name) if self.built_in else None
        if make is None:
            return None
        supported = inspect.signature(make).parameters
        for name, parameter in self.operation.signature.parameters.items():
            value = self.values[name]
            if name in self.inputs:
                fits = isinstance(value, np.ndarray) if name in supported else value is None
            elif name in supported:
                fits = value is not None or supported[name].default is None
            else:
                fits = value == parameter.default
            if not fits:
                return None
        arrays = {name: peer.put(self.inputs[name]) for name in self.inputs if name in supported}
        form = make(**{name: self.values[name] for name in supported} | arrays)
        return form and (form, [*arrays.values(), *(peer.randomness() * self.draws)])

    def _formula(self, peer: Peer, direction: str, keeping: bool = False) -> Entry:
        if not peer.general:
            raise Absent
        formula = translate(*self._on_host(direction), peer, self.dtype, keeping)
        call = peer.bind(formula.function, formula.arguments)
        return Entry(call, formula.source, formula.given_draws)

    def _their_forward(self, peer: Peer) -> Entry:
        if found := self._form(peer):
            return Entry(peer.bind(found[0].forward, found[1]))
        return self._formula(peer, "forward")

    def _their_backward(self, peer: Peer) -> Entry:
        if peer.general and (found := self._form(peer)):
            (cotangent,) = self._cotangents.values()
            return backward_entry(peer, *found, peer.put(cotangent))
        entry = self._formula(peer, "backward")
        if not entry.given_more:
            return entry
        keeping = self._formula(peer, "forward", keeping=True).call
        keeping()  # A peer that fails at this is left out, as for any other failure.
        return entry._replace(keeping=keeping)


def _call(make: Callable[[], Thunk]) -> Any:
    return make()()
