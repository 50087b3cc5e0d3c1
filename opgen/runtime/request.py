"""What a back end is asked to do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opgen.caching import Memo
from opgen.codegen.code import Code
from opgen.ir.node import Node
from opgen.plan.call import Call
from opgen.plan.planner import Plan, Specialised
from opgen.runtime import overlap

Patches = tuple[tuple[int, int], ...]  # (word, slot): a call adds the slot to the launch's word


class Request(NamedTuple):
    name: str
    call: Call
    specialised: Specialised
    code: Code
    arrays: dict[Node, Any]  # ndarrays, or device arrays
    out: Sequence[Any]  # one entry for each output
    seeds: Mapping[Node, int]
    memo: Memo[Any]  # for the back end's own use, across the calls of one function

    def check_out(self, arrays: Sequence[overlap.Array | None]) -> None:
        names = [output.name for output in self.call.program.graph.outputs]
        overlap.check_outputs(self.name, names, arrays, self.specialised.outputs)

    def words(self, nodes: Sequence[Node]) -> list[int]:
        real, seeds = self.specialised.real, self.seeds
        return [seeds[node] if node in seeds else self.call.word(node, real) for node in nodes]


def endangered(
    plan: Plan, arrays: Mapping[Node, overlap.Array], out: Sequence[overlap.Array | None]
) -> list[Node]:
    """The inputs that must be copied before the plan writes to `out`."""
    return [
        node
        for node, source in arrays.items()
        if any(
            target is not None
            and overlap.must_copy(source, target, (plan.inputs[node], buffer) in plan.in_place)
            for target, buffer in zip(out, plan.outputs)
        )
    ]


def plan_slots(plan: Plan, seeds: Sequence[Node]) -> tuple[list[Node], list[Patches]]:
    """The values that a call supplies, every seed first, and each launch's patches.

    A call's slots are the addresses of the inputs, outputs and temporaries, and then those values.
    """
    taken = [node for each in plan.launches for _, node in each.params.values]
    values = list(dict.fromkeys([*seeds, *taken]))
    sources = [*plan.inputs.values(), *plan.outputs, *plan.temporaries, *values]
    slots: dict[object, int] = {each: at for at, each in enumerate(sources)}
    return values, [
        tuple((word, slots[source]) for word, source in each.params.patches)
        for each in plan.launches
    ]
