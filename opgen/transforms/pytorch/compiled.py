"""A transformed function under torch.compile: one node, and a guard on what it closes over."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from opgen.bridges.pytorch import memory, private
from opgen.bridges.pytorch.dynamo import Frame, comptime, fake
from opgen.bridges.pytorch.shapes import example
from opgen.errors import TraceWarning
from opgen.runtime.function import Function
from opgen.transforms import trees
from opgen.transforms.recording import Arguments
from opgen.transforms.trace import Origin, is_array, one_backend
from opgen.transforms.traces import Entry
from opgen.transforms.watching import guards
from opgen.transforms.watching.watch import History, Watch


@private.disable_dynamo  # type: ignore[untyped-decorator]
def _uncompiled(fused: Any, args: Any, kwargs: Any) -> Any:
    return fused(*args, **kwargs)


def call_fused(fused: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo traces this, and not opgen's own tracer."""
    results = ...
    comptime(_add_fused)
    return _uncompiled(fused, args, kwargs) if results is ... else results


def _run(function: Function, backend: str | None, contiguous: bool, *arguments: Any) -> Any:
    results = function.call(arguments, None, backend, None)
    return tuple(each.contiguous() if contiguous else each for each in results)


def _real(leaf: Any) -> Any:
    """For a fake tensor, a real one of its present sizes that takes the memory of one element."""
    if not isinstance(leaf, Tensor):
        return leaf
    one = torch.zeros((), dtype=leaf.dtype, device=leaf.device, requires_grad=leaf.requires_grad)
    return one.expand([example(size) for size in leaf.shape])


class _Given:
    """A call's arguments, with a fake tensor or a plain number for each value of the graph."""

    def __init__(self, frame: Frame) -> None:
        def convert(variable: Any) -> Any:
            try:
                return variable.as_proxy()
            except NotImplementedError:  # such as `self`
                return frame.identity(variable)

        named = frame.locals["kwargs"].keys_as_python_constant()
        args = tuple(map(convert, frame.locals["args"].items))
        self.proxies: dict[int, Proxy] = {}  # by the id of what stands for each
        self.floats: list[float] = []
        given = args, {name: convert(variable) for name, variable in named.items()}
        self.args, self.kwargs = trees.mapped(self._stand_in, given)

    def _stand_in(self, leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return leaf
        value = fake(leaf)
        if isinstance(value, torch.SymFloat):
            self.floats.append(value := example(value) * 1)  # an object of its own
        elif not isinstance(value, Tensor):
            return bool(value) if isinstance(value, torch.SymBool) else int(value)
        self.proxies[id(value)] = leaf
        return value

    def pin(self, entry: Entry) -> None:
        """Ties the compiled code to each float that is no argument of the trace's graph."""
        leaves = Arguments(self.args, self.kwargs).leaves
        pinned = {pin.leaf for pin in entry.pins}
        free = {id(leaf) for at, leaf in enumerate(leaves) if at not in pinned}
        free -= {id(leaves[at]) for at in pinned}
        for value in self.floats:
            if id(value) not in free:
                float(fake(self.proxies[id(value)]))


class _Surroundings:
    """Called, it tells whether compiled code still holds. That reads its tensors from `inputs`.

    `outline` traces again, to tell whether a change has left the graph as it was.
    """

    def __init__(self, function: object, history: History, outline: Callable[[], object]) -> None:
        self._replay = partial(Watch.replayed, function, history, all_arrays=True)
        self.first = self._latest = self._replay()
        self._outline, self._first_outline, self._same = outline, outline(), True
        self.inputs: list[Any] = []
        self.places: dict[int, int] = {}  # for some of those, where they are in a watch's arrays

    def __call__(self) -> bool:
        if not self._latest.hold():
            self._latest = latest = self._replay()
            self._same = not latest.unknown and latest.facts == self.first.facts
            for at, place in self.places.items():
                self.inputs[at] = (latest if self._same else self.first).arrays[place]
        return self._same or self._outline() == self._first_outline


def _is_about_to_change(frame: Frame, watch: Watch) -> bool:
    """Dynamo puts off a function's assignments until it returns, so a trace would miss them."""
    if any(isinstance(each, np.ndarray) for each in watch.arrays) and frame.has_written_numpy():
        return True
    effects = frame.output.side_effects
    swapped = effects.ignore_mutation_on_these_variables  # by `torch.func.functional_call`
    return any(
        watch.reads(identity, effects.store_attr_mutations.get(variable, ()))
        for identity, variable in effects.id_to_variable.items()
        if variable.source and (effects.is_modified(variable) or variable in swapped)
    )


def _guard(fused: Any, holds: Callable[[], bool], of_method: bool) -> None:
    """Dynamo keeps guards for good, so `fused` owns the test, unless instances share `fused`."""
    reason = f"what {fused!r} closes over is unchanged"
    if not of_method:
        vars(fused).setdefault("_compiled", []).append(holds)
    found = (lambda: holds) if of_method else weakref.ref(holds)

    def install(builder: Any, guard: Any) -> None:
        private.add_guard(builder, guard, lambda _: (found() or bool)(), reason)

    private.install_guard(private.sources.GlobalStateSource().make_guard(install))


def _give_up(frame: Frame, problem: str, entry: Entry) -> None:
    """Leaves the call out of the graph, or where that is not allowed, warns."""
    made = (what for source, what in entry.feeds if source is Origin.CONSTANT)
    if frame.may_break or any(getattr(each, "requires_grad", False) for each in made):
        frame.leave_out(problem)
    place = frame.output.root_tx.frame_summary()
    message = (
        f"{problem}, but compiled code keeps one trace; fuse it with frozen=True to accept that"
    )
    warnings.warn_explicit(message, TraceWarning, place.filename, place.lineno)


def _add_fused(context: Any) -> None:
    frame = Frame(context)
    fused, given = frame.identity(frame.locals["fused"]), _Given(frame)
    args, kwargs = given.args, given.kwargs
    try:
        backend = fused.backend_of(kwargs)
        entry, arguments, tether, watched = fused.find(Arguments(args, kwargs), True, None, backend)
        backend = one_backend(backend, entry.backend)
    except Exception as problem:
        frame.leave_out(f"{fused!r} raised {type(problem).__name__}: {problem}")
    others = [each for each in arguments if is_array(each) and id(each) not in given.proxies]
    if not frame.has_tensors() and not any(isinstance(each, Tensor) for each in others):
        frame.leave_out(f"{fused!r} is called on no tensor")
    given.pin(entry)

    inputs, reason = list[Any](), entry.fleeting
    if tether and tether.kept.history and not reason:
        outline = partial(fused.outline, *trees.mapped(_real, (args, kwargs)))
        holds: Any = _Surroundings(watched, tether.kept.history, outline)
        if _is_about_to_change(frame, holds.first):
            frame.leave_out(f"the compiled function assigns to something that {fused!r} reads")
        places = {id(each): at for at, each in enumerate(tether.arrays) if isinstance(each, Tensor)}
        holds.places = {
            at: places[id(each)] for at, each in enumerate(others) if id(each) in places
        }
        inputs, reason = holds.inputs, holds.first.unknown
    else:  # it is frozen, or cannot be watched
        arrays = (each for each in others if isinstance(each, np.ndarray) and not reason)
        holds = partial(guards.hold, [guards.same_bytes(each, each.tobytes()) for each in arrays])
    if reason:
        _give_up(frame, f"{fused!r} is traced on every call, because {reason}", entry)
    else:
        _guard(fused, holds, watched is not fused.__wrapped__)

    inputs += [x if isinstance(x, Tensor) else memory.as_tensor(np.array(x)) for x in others]
    for each, variable in zip(others, frame.add_inputs(entry.function, inputs)):
        given.proxies[id(each)] = variable.as_proxy()
    call = partial(_run, entry.function, backend, entry.contiguous)
    operands = [given.proxies.get(id(each), each) for each in arguments]
    made = iter(frame.add_call(entry.function, call.args[1:], call, operands, {}).items)
    results = entry.structure.build(next(made) if leaf is ... else leaf for leaf in entry.fixed)
    frame.locals["results"] = private.sourceless.create(frame.translator, results)
