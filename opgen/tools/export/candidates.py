"""One recorded run of the planner, as the data that an exported library reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from opgen.ir.node import Node
from opgen.plan.call import Call
from opgen.plan.encoding import kernel_arguments, plan_words
from opgen.plan.launch import Variant
from opgen.plan.planner import Plan, Specialised
from opgen.tools.export.evaluation import RecordingEvaluator, RunTimeReal
from opgen.tools.export.flags import Dims
from opgen.tools.export.recorded import Recorded, Recording, sum_of
from opgen.tools.export.steps import ExportedSteps
from opgen.tools.export.sums import Atom, Sum

_NO_PLAN = Plan({}, [], [], [], set())


class Planned(NamedTuple):
    call: Call
    specialised: Specialised
    plan: Plan


class Array(NamedTuple):
    """An argument's type in one plan."""

    name: str
    shape: tuple[Sum, ...]
    dtype: str


class Candidate(NamedTuple):
    """A plan for the calls that pass its guards, or else the message that refuses them."""

    sample: Mapping[Atom, int]
    guards: list[Sum]
    cost: Sum  # of the wishes that a call fails
    arrays: list[Array]  # the inputs, and then the outputs
    variants: tuple[Variant, ...]
    tasks: list[Sum]  # of each launch
    effort: int  # that it took to record
    # As the library reads it:
    words: list[list[int]]  # in the groups of `plan_words`
    testing_steps: int  # after which the guards have run, and the cost is known
    cost_slot: int
    fills: list[tuple[int, int]]  # the words that are known only at run time, with their slots
    shape_slots: list[int]  # of each axis whose size no flag gives
    in_place: list[tuple[int, int]]  # as in `Plan`, by positions in `arrays`
    refusal: list[Any]  # text and values in turn: each is a `Sum` or None, with a slot


class Encoder:
    """`arguments` are `ExportedSteps`', and `bound` has the value of each parameter."""

    def __init__(
        self, arguments: Sequence[Node | str], recording: Recording, bound: Mapping[Node, Any]
    ) -> None:
        self._arguments, self._recording, self._bound = arguments, recording, bound

    def encode(self, inputs: Mapping[Node, Dims | None], outcome: Planned | str) -> Candidate:
        """`outcome` may be the message of a refusal."""
        while True:  # To work out a step's node may take a guard, and all guards must come first.
            count, found = len(self._recording.guards), self._encode(inputs, outcome)
            if count == len(self._recording.guards):
                return found

    def _encode(self, inputs: Mapping[Node, Dims | None], outcome: Planned | str) -> Candidate:
        recording = self._recording
        plan = _NO_PLAN if isinstance(outcome, str) else outcome.plan
        given = [*plan.inputs.values(), *filter(None, plan.outputs)]
        buffers = [*given, *plan.temporaries]
        evaluate = RecordingEvaluator(recording, self._bound)
        steps = ExportedSteps(len(buffers), self._arguments, evaluate)
        for guard in recording.guards:
            steps.guard(guard)
        cost = recording.cost()
        cost_slot, testing_steps = steps.of_sum(cost), len(steps.steps)

        name, draws, refusal = "", False, []
        if isinstance(outcome, str):
            refusal = self._quoting(steps, outcome)
        else:
            call, specialised, _ = outcome
            name, draws = call.name, specialised.draws and bool(call.program.graph.seeds)
            for node in kernel_arguments(plan):
                steps.add_kernel_argument(node, call, specialised.real)
        arrays = [Array(each.name, tuple(map(sum_of, each.shape)), each.dtype) for each in given]
        flagged = {at for at, dims in enumerate(inputs.values()) if dims is not None}
        derived = [n for at, array in enumerate(arrays) if at not in flagged for n in array.shape]
        shape_slots = [*map(steps.of_sum, derived)]

        def open_words(groups: list[list[Any]]) -> list[tuple[int, int]]:
            words = enumerate(chain.from_iterable(groups))
            return [(at, steps.of_sum(n.value)) for at, n in words if isinstance(n, Recorded)]

        lay_out = partial(plan_words, name, plan, buffers, steps, draws)
        open_words(lay_out())  # This makes their steps, which move the words that follow.
        groups, variants = lay_out(), tuple(launch.variant for launch in plan.launches)
        assert len(recording.unquoted(repr(variants))) == 1, "a kernel's text has a size in it"
        return Candidate(
            *(recording.sample, recording.guards, cost, arrays, variants),
            [sum_of(launch.tasks) for launch in plan.launches],
            recording.effort,
            [[0 if isinstance(n, Recorded) else int(n) for n in group] for group in groups],
            *(testing_steps, cost_slot, open_words(groups), shape_slots),
            sorted((given.index(source), given.index(result)) for source, result in plan.in_place),
            refusal,
        )

    def _quoting(self, steps: ExportedSteps, message: str) -> list[Any]:
        parts = self._recording.unquoted(message)
        parts[1::2] = [
            (None, steps.of_node(each.node))
            if isinstance(each, RunTimeReal)
            else (each.value, steps.of_sum(each.value))
            for each in parts[1::2]
        ]
        return parts
