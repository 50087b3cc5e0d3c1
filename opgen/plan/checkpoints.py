"""The values of a long chain of reductions that go through memory, and the memory that they share.

A kernel computes each element from the inputs and from earlier reductions' results. So the n-th
round of a loop such as Sinkhorn's would repeat all those before it, in its text and in its work.
A checkpoint is a value that is stored, so that later kernels start from there.
"""

import math
from collections.abc import Collection, Sequence

from opgen.ir.node import Node, walk
from opgen.ir.sizes import bets, happens
from opgen.ir.structural import Role, role, unwrap
from opgen.plan.launch import Launch
from opgen.plan.program import Program, is_pointwise, operands
from opgen.plan.survey import Survey
from opgen.plan.terms import Buffer

_FEWEST_LINKS = 13  # reductions and scans, below which nothing is stored
_LINK_COST = 64  # in `Primitive.cost`: what each of them adds to a kernel that uses its result
_MOST_REPEATED = 512  # likewise: a value that costs this much to make again is stored


def choose(program: Program, survey: Survey) -> list[Node]:
    """Arguments first. None is larger than the call's own arrays, which bounds the memory."""
    links = survey.combining
    if len(links) < _FEWEST_LINKS:
        return []
    reductions = {node for node in links if role(node) is Role.REDUCTION}
    results = set(map(unwrap, program.outputs))
    arrays = [node for node in survey.nodes if node.op == "input" or node in results]
    room = [math.prod(survey.shape(node)) for node in arrays]
    chosen: dict[Node, None] = {}

    def sources(node: Node) -> Sequence[Node]:
        if node.host or node in chosen or node in reductions:
            return ()
        return survey.needs(node)[0] if is_pointwise(node) else operands(node)

    def cost(node: Node) -> int:
        own = is_pointwise(node) and node not in chosen
        return survey.needs(node)[1] if own else _LINK_COST * (node in links)

    for node in survey.nodes:
        if node in program.stage.cuts and is_pointwise(node) and survey.passed(node) is node:
            size = math.prod(survey.shape(node))
            is_costly = sum(map(cost, walk([node], sources))) >= _MOST_REPEATED
            if is_costly and size and any(bets(size <= each) for each in room):
                chosen[node] = None
    return list(chosen)


def share_memory(launches: Sequence[Launch], stored: Collection[Buffer]) -> list[Launch]:
    """Has each of `stored` take the place of one like it that no later launch reads."""
    last = {buffer: at for at, each in enumerate(launches) for _, buffer in each.params.buffers}
    places: dict[Buffer, Buffer] = {}
    free: list[Buffer] = []
    found = []
    for at, launch in enumerate(launches):
        own = dict.fromkeys(buffer for _, buffer in launch.params.buffers if buffer in stored)
        for buffer in own:
            if buffer not in places:
                places[buffer] = next((each for each in free if _is_like(each, buffer)), buffer)
                free = [each for each in free if each is not places[buffer]]
        free += [places[buffer] for buffer in own if last[buffer] == at]
        buffers = [(word, places.get(each, each)) for word, each in launch.params.buffers]
        found.append(launch._replace(params=launch.params._replace(buffers=buffers)))
    return found


def _is_like(first: Buffer, second: Buffer) -> bool:
    sizes = math.prod(first.shape), math.prod(second.shape)
    return first.dtype == second.dtype and happens(sizes[0] == sizes[1])
