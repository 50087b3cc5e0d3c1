"""`op.each`: an op over lists of arrays.

The dispatcher finds every item's route, and has the executor run them together. An item that has
no route is first *rehearsed*: called as usual, but stopped before its launches. That raises its
errors, compiles its kernels and leaves a route. Unless routes serve all, the items run one by one.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from types import MethodType
from typing import Any, NoReturn

from opgen import registry
from opgen.runtime import backends, binding, fast_path, overlap
from opgen.runtime.fast_path import Learn
from opgen.runtime.function import Function, intercepted, rehearsing, tracing
from opgen.runtime.native import loader
from opgen.runtime.request import Request
from opgen.runtime.seeds import Seeds
from opgen.runtime.views import View, ghost


class _Stopped(BaseException):
    """Carries what a call knew at the point where it was stopped."""


def _stop(*known: Any, **_: Any) -> NoReturn:
    raise _Stopped(*known)


def _plan_only(request: Request, backend: str | None, learn: Learn | None) -> NoReturn:
    rehearsing.set(None)  # for the copies that it may make
    read, written = (
        [ghost(array) if type(array) is View else array for array in arrays if array is not None]
        for arrays in (request.arrays.values(), request.out)
    )
    _, trail = backends.run(request._replace(rehearsal=True), backend)
    if learn and trail:
        learn(trail)
    _stop(read, written)


class Items:
    """One call of `each`. `lists` has the inputs and outputs that differ between items."""

    def __init__(
        self, function: Function, arguments: Sequence[Any], out: Any, backend: str | None, seed: Any
    ) -> None:
        self.function, self.name = function, f"{function.name}.each"
        self.arguments, self.backend, self.seed = list(arguments), backend, seed
        outputs = function.graph.outputs
        if len(outputs) == 1 and isinstance(out, tuple) and len(out) != 1:
            out = list(out)
        self.out = [] if out is None else overlap.unpack(self.name, out, len(outputs))
        given = [
            (f"`{p.name}`", v) for p, v in zip(function.parameters, arguments) if not p.node.host
        ]
        given += [(f"`out` for {each.name}", value) for each, value in zip(outputs, self.out)]
        self.lists = {name: value for name, value in given if isinstance(value, list | tuple)}
        for name, value in given:  # NumPy would stack a ParameterList, for all items to share
            if (
                name not in self.lists
                and isinstance(value, Iterable)
                and not hasattr(value, "ndim")
            ):
                kind = type(value).__name__
                raise TypeError(f"{self.name}: {name} must be a list or an array, not {kind}")
        if not self.lists:
            raise TypeError(f"{self.name} takes a list of arrays for at least one input")
        if len(lengths := set(map(len, self.lists.values()))) > 1:
            found = ", ".join(f"{name} has {len(each)}" for name, each in self.lists.items())
            raise ValueError(f"{self.name}: the lists must have one length, but {found}")
        (self.count,) = lengths
        self.seeds: list[Seeds] = []  # each item's, if a bridge has drawn them
        self.direct = False  # as in `FastPath`
        self._touched: dict[int, Any] = {}

    def values(self) -> Iterator[Any]:
        return chain(self.arguments, self.out, *self.lists.values())

    def calls(self) -> list[tuple[Any, ...]]:
        """Each item's arguments, with its `out=`, back end and seed, as a dispatcher takes them."""

        def column(value: Any, shared: bool = False) -> Any:
            listed = not shared and isinstance(value, list | tuple)
            return value if listed else repeat(value, self.count)

        inputs = [column(v, p.node.host) for p, v in zip(self.function.parameters, self.arguments)]
        out = zip(*map(column, self.out)) if self.out else repeat(None)
        return list(zip(*inputs, out, repeat(self.backend), self.seeds or repeat(self.seed)))

    @contextlib.contextmanager
    def blaming(self, at: int) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, RuntimeError) as problem:
            problem.args = (f"{problem} (item {at} of {self.name})",)
            raise

    def _rehearse(self, at: int, call: tuple[Any, ...]) -> Any:
        """Returns the arrays that the call reads, and those that it writes."""
        if at not in self._touched:
            *arguments, seed = call
            if seed is None and self.function.graph.seeds and not self.function.redraws:
                seed = 0  # so that none is drawn
            context = contextvars.copy_context()
            context.run(rehearsing.set, _plan_only)
            fast_path.suspensions.append(self)
            try:
                with self.blaming(at):
                    context.run(self.function.entry.call, *arguments, seed)
                self._touched[at] = (), ()
            except _Stopped as stopped:
                self._touched[at] = stopped.args
            finally:
                fast_path.suspensions.remove(self)
        return self._touched[at]

    def together(self, rehearses: bool = False) -> list[Any] | None:
        """Each item's results. None, with nothing drawn or written, unless routes serve all."""
        calls, entry = self.calls(), self.function.entry
        if rehearses and calls and isinstance(entry.call, MethodType):
            self._rehearse(0, calls[0])  # the first route makes the dispatcher
        if isinstance(entry.call, MethodType) or not (extension := loader.loaded_extension()):
            return None
        found: list[Any] | None = extension.each(
            entry.call, calls, self.direct, rehearses and self._rehearse
        )
        return found

    def one_by_one(self) -> list[Any]:
        found = []
        for at, call in enumerate(self.calls()):
            with self.blaming(at):
                found.append(self.function.entry.call(*call))
        return found

    def run(self) -> list[Any]:
        for at, parameter in enumerate(self.function.parameters):
            if parameter.node.host:
                self.arguments[at] = binding.given_attribute(
                    self.name, parameter, self.arguments[at]
                )
        if found := self.together(rehearses=True):
            return found
        if self.out:
            touched = [self._rehearse(at, call) for at, call in enumerate(self.calls())]
            overlap.check_items(self.name, touched)
        return self.one_by_one()


def each(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The op over lists of arrays, in as few launches as there are variants of its kernels.

    An input or an entry of `out=` is a list with one array for each item, or one value that all
    share. Attributes are shared. It returns a list for each output, has no gradient, and checks
    every item before it writes any. Item i draws as the i-th of as many plain calls would.
    """
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
        from opgen.bridges.pytorch.dynamo import call_op

        return call_op(op._opgen[0], op._opgen[1], True, args, kwargs)
    try:
        with intercepted(_stop):  # The op's own signature sorts the arguments.
            op(*args, **kwargs)
    except _Stopped as stopped:
        _, *call = stopped.args
    owner, direction = op._opgen
    items = Items(getattr(owner, direction), *call)
    found = items.one_by_one() if tracing.get() else items.together()
    if found is None:
        bridge = registry.find(registry.itemisers, set(map(type, items.values())))
        found = bridge(items) if bridge else items.run()
    count = len(items.function.graph.outputs)
    return found if count == 1 else tuple([row[at] for row in found] for at in range(count))
