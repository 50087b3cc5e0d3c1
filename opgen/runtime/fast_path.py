"""Teaches the C dispatcher a call that has just run, so that the like of it needs no Python.

Calls are alike if they differ only in their arrays' data and streams, their seeds, and the values
of their float and int attributes. Device arrays must also agree in whether they are aligned.
"""

from __future__ import annotations

import enum
import functools
import inspect
import math
import os
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from opgen.ir.node import Kind, Node
from opgen.plan.encoding import MOST_WORDS, pack
from opgen.runtime import device_arrays, seeds
from opgen.runtime.binding import Default, is_plain
from opgen.runtime.executable import Ready, slots_of
from opgen.runtime.native import loader
from opgen.runtime.request import Request
from opgen.runtime.views import Layout, Made, View

_ENDING = ("out", "backend", "seed")  # of every call's arguments
# Below this, a serial call is over too soon to be worth the wait to get the GIL back.
_MANY_TASKS = 16
_POOLED_BYTES = 256 << 10  # from which a temporary comes from the pool of freed outputs
_MISSING = Default(None)
_SIMPLE = {type(None), bool, int, float, str, tuple, list, np.float64, np.float32, np.int64}

# The dict behind `os.environ`. Asking that, or `getenv`, takes a tenth of a small call's time.
ENVIRONMENT: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
SETTING = b"OPGEN_BACKEND"

# While anything is in here, as during a trace, dispatchers pass every call to their fallback.
suspensions: list[object] = []
# What reads each type of device array. A type that an interceptor takes never gets in.
_readers: dict[type, Callable[[Any], View | None]] = {}


class Varying(enum.IntEnum):
    """Which numbers a route takes as they come, at one position. Any others are in its key."""

    FLOATS = 0
    NUMBERS = 1  # ints too
    SCALARS = 2  # and NumPy's float64, float32 and int64


class Trail(NamedTuple):
    """How a call ran. The last three are for a GPU."""

    request: Request
    ready: Ready
    leader: View | None = None
    empty: Callable[[View, Layout], Made] | None = None
    waits: bool = False


class Shortcut(NamedTuple):
    """What native/python/shortcut.c needs to do the work of a public function's frame."""

    dispatcher: Any
    names: tuple[str | None, ...]  # of the dispatcher's arguments; None if the function lacks one
    defaults: tuple[Any, ...]
    positional: tuple[str, ...]  # the first names, which need no keyword
    marker: type  # of the defaults that only the frame can resolve, or report as missing
    # The function's own, which must not have been replaced:
    code: CodeType
    given_defaults: tuple[Any, ...] | None
    given_keyword_defaults: dict[str, Any] | None


# Takes how a call ran, or a *detour*: a function to hand the like of it to, with its arguments.
Learn = Callable[[Trail | Callable[..., Any]], None]


@functools.cache
def _connected() -> Any:
    extension = loader.extension()
    assert extension
    monitoring = getattr(sys, "monitoring", None)
    extension.connect(
        *(seeds.states, seeds.Seeds, suspensions, View, _readers, ENVIRONMENT, SETTING),
        *((monitoring.get_tool, monitoring.PROFILER_ID) if monitoring else (None, None)),
    )
    return extension


def _varying(node: Node) -> Varying:
    if node.kind not in (Kind.INT, Kind.REAL):
        return Varying.FLOATS
    return Varying.SCALARS if node.host else Varying.NUMBERS


def _as_given(request: Request, used: Any, given: Any) -> bool:
    """Whether an array went to the kernels as it came. The dispatcher converts none."""
    if request.lender and (owner := request.lender.owner(used)) is not None:
        return owner is given and (type(used) is View or is_plain(used))
    if type(used) is View:
        return used is given or used.array is given
    return used is given and (used is None or (type(used) is np.ndarray and is_plain(used)))


def _is_read_alike(node: Node, value: Any) -> bool:
    """The dispatcher does not look inside an array for an attribute, or make an int of a float."""
    if isinstance(value, float | np.floating) and node.kind is not Kind.REAL:
        return False
    return type(value) in _SIMPLE


def _layouts(trail: Trail) -> tuple[Layout | None, ...]:
    """For each buffer, what the route allocates. The executor allocates the other temporaries."""
    request, leader = trail.request, trail.leader
    layouts, count = trail.ready.executable.layouts, len(request.out)
    outputs = [layout if given is None else None for layout, given in zip(layouts, request.out)]
    least = _POOLED_BYTES if not leader else 0 if leader.library.serves_temporaries else math.inf
    temporaries = [each if each and each.size >= least else None for each in layouts[count:]]
    return (*[None] * len(request.arrays), *outputs, *temporaries)


def _default(parameter: inspect.Parameter) -> Any:
    return _MISSING if parameter.default is parameter.empty else parameter.default


def _shortcut(dispatcher: Any, public: FunctionType, names: Sequence[str]) -> Shortcut:
    own = inspect.signature(public).parameters
    passed = [*(own[name] for name in names), *map(own.get, _ENDING)]
    leading = takewhile(lambda pair: pair[0] is pair[1], zip(passed, own.values()))
    return Shortcut(
        dispatcher,
        tuple(sys.intern(each.name) if each else None for each in passed),
        tuple(each and _default(each) for each in passed),
        tuple(each.name for _, each in leading if each.kind is each.POSITIONAL_OR_KEYWORD),
        *(Default, public.__code__, public.__defaults__, public.__kwdefaults__),
    )


def _no_route(*arguments: Any) -> Any:
    return NotImplemented


class FastPath:
    """`call(*arguments, out, backend, seed)` follows a route that it has learnt, or calls `slow`.

    Given `parameters`, the arguments are a graph's own, and so its ints may vary too, but for
    those given to the `keyed` ones. Routes on tensors also depend on what `settings` returns.

    `direct` takes the same arguments from a bridge that has seen to all but the kernels. Where it
    has no route, it returns NotImplemented.
    """

    def __init__(
        self,
        slow: Callable[..., Any],
        parameters: Sequence[Node] = (),
        keyed: Collection[Node] = (),
        settings: Callable[[], Hashable] | None = None,
    ) -> None:
        self.call = self.slow = slow
        self.direct: Callable[..., Any] = _no_route
        self._settings = settings
        self._varying = bytes(Varying.FLOATS if n in keyed else _varying(n) for n in parameters)
        self._dispatcher: Any = None
        self._public: tuple[FunctionType, Sequence[str]] | None = None

    def _varies(self, at: int, operands: Sequence[Any]) -> bool:
        if type(operands[at]) is int:
            return at < len(self._varying) and self._varying[at] != Varying.FLOATS
        return type(operands[at]) is not bool

    def remember(self, arguments: Sequence[Any], route: Any, direct: bool = False) -> None:
        """`route` is a detour, or the parts of `new_route` in native/python/route.c."""
        if not loader.loaded_extension():
            return
        dispatcher = self._dispatcher = self._dispatcher or _connected().Dispatcher(
            self.slow, self._varying, self._settings
        )
        dispatcher.remember(tuple(arguments), direct, route)
        self.call, self.direct = dispatcher, dispatcher.direct
        self._take_over()

    def serve(self, public: FunctionType, names: Sequence[str]) -> None:
        """`public` only passes these parameters and `_ENDING` to `call`, so it needs no frame."""
        self._public = public, names
        self._take_over()

    def _take_over(self) -> None:
        if self._dispatcher and (waiting := self._public):
            self._public = None
            _connected().take_over(waiting[0], _shortcut(self._dispatcher, *waiting))

    def learn(
        self,
        arguments: Sequence[Any],
        trail: Trail,
        positions: Mapping[Node, int],
        outputs: int | Sequence[int],
        fresh_seeds: bool,
        direct: bool = False,
    ) -> None:
        """`positions` finds parameters among `arguments`; `outputs` picks one result or a tuple."""
        request, ready, leader, empty, waits = trail
        as_given, lender = functools.partial(_as_given, request), request.lender
        fresh_seeds = fresh_seeds and not lender  # a bridge has its own generator
        for node, used in request.arrays.items():
            if node not in positions or not as_given(used, arguments[positions[node]]):
                return
        out_at = len(arguments) - len(_ENDING)
        out = arguments[out_at]
        operands = [*arguments[:out_at], *(out if type(out) is tuple else [out])]
        executable = ready.executable
        slots = slots_of(request, ready, [0] * len(executable.encoded.sizes))
        others = ((n, arguments[at]) for n, at in positions.items() if n not in request.arrays)
        if not (
            ready.evaluated
            and len(slots) <= MOST_WORDS
            and all(_is_read_alike(node, value) for node, value in others)
            and (out is None or all(map(as_given, request.out, operands[out_at:])))
        ):
            return
        sources = [positions[node] for node in request.arrays]
        sources += [-1 if each is None else out_at + at for at, each in enumerate(request.out)]
        buffers = [*request.arrays.values(), *request.out]
        for slot, (view, at) in enumerate(zip(buffers, sources)):
            if type(view) is View:
                slots[slot] = view.pointer
                if view is not operands[at] and not (lender and lender.owner(view) is not None):
                    _readers[type(view.array)] = device_arrays.reader_of(view.array.__class__)

        plan, encoded = executable.plan, executable.encoded
        made = [len(plan.inputs) + at if buffer else -1 for at, buffer in enumerate(plan.outputs)]
        results = [made[outputs]] if isinstance(outputs, int) else [made[at] for at in outputs]
        numbers = [
            (slot, positions[node], node.kind is Kind.REAL)
            for slot, node in enumerate(encoded.arguments, len(encoded.sizes))
            if node in positions and self._varies(positions[node], operands)
        ]
        long = any(each.parallel or each.tasks >= _MANY_TASKS for each in plan.launches)
        wiring = [  # `Wiring` in native/python/route.c
            len(request.seeds) if fresh_seeds or encoded.draws else 0,
            fresh_seeds,
            long or leader is not None,
            next((at for view, at in zip(buffers, sources) if view is leader), -1),
            *(waits, isinstance(outputs, int), len(results), len(numbers)),
            *(*sources, *[-1] * len(plan.temporaries), *results),
            *(word for number in numbers for word in number),
        ]
        route = encoded.data, executable.device, pack(wiring), slots.tobytes(), _layouts(trail)
        self.remember(arguments, (request.call.name, *route, empty), direct)
