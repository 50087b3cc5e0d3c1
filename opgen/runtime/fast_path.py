"""Lets a call that has run on `cpu` before run again without any Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opgen.ir.node import Node
from opgen.runtime.binding import is_plain
from opgen.runtime.cpu import backend as cpu
from opgen.runtime.cpu import native
from opgen.runtime.request import Request

_ENDING = ("out", "backend", "seed")  # of every call's arguments


def _replayable(arguments: Sequence[Any], request: Request, positions: Mapping[Node, int]) -> bool:
    """Whether every array went to the kernels as it came, and only to them.

    The dispatcher neither converts an array nor looks inside one that stands for an attribute.
    """
    return all(
        request.arrays.get(node) is arguments[at]
        for node, at in positions.items()
        if node in request.arrays or isinstance(arguments[at], np.ndarray)
    ) and all(each is None or is_plain(each) for each in request.out)


class FastPath:
    """`call(*arguments, out, backend, seed)` replays what it has learnt, or else calls `slow`."""

    def __init__(self, slow: Callable[..., Any]) -> None:
        self.call = self._slow = slow
        self._dispatcher: native.Dispatcher | None = None

    def learn(
        self,
        arguments: Sequence[Any],
        request: Request,
        positions: Mapping[Node, int],
        outputs: int | Sequence[int],
        fresh_seeds: bool,
    ) -> None:
        """`positions` finds parameters among `arguments`; `outputs` picks one result or a tuple."""
        if not _replayable(arguments, request, positions):
            return
        dispatcher = self._dispatcher = self._dispatcher or native.make_dispatcher(self._slow)
        if dispatcher is None:
            return
        plan, runner, values = cpu.compiled(request, request.out)
        made = [len(plan.inputs) + at if buffer else -1 for at, buffer in enumerate(plan.outputs)]
        results = made[outputs] if isinstance(outputs, int) else tuple(made[at] for at in outputs)
        if results == -1:
            return
        sources = [positions[node] for node in request.arrays]
        out_at = len(arguments) - len(_ENDING)
        sources += [-1 if each is None else out_at + at for at, each in enumerate(request.out)]
        sources += [-1] * len(plan.temporaries)
        seeds = range(len(request.seeds) if fresh_seeds or request.specialised.draws else 0)
        words = request.words(values)
        dispatcher.remember(tuple(arguments), runner, sources, words, seeds, fresh_seeds, results)
        self.call = dispatcher
