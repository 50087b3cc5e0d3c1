"""The excerpts of a large program, which its kernels hold in place of its whole function.

A call of the whole function costs the compiler all of it, however little the call wants. That is
nothing for an ordinary op, but grows as the square of a program with many cuts or kernels.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from opgen.ir.node import Node
from opgen.ir.primitives import PRIMITIVES

_HEAVY_COST = 16  # in `Primitive.cost`: that of a function such as `exp`
_MOST_HEAVY, _MOST_OPERATIONS = 32, 400  # that are worth inlining wherever they are called


def is_heavy(node: Node) -> bool:
    return node.op in PRIMITIVES and PRIMITIVES[node.op].cost >= _HEAVY_COST


def is_long(nodes: Collection[Node]) -> bool:
    return len(nodes) > _MOST_OPERATIONS or sum(map(is_heavy, nodes)) > _MOST_HEAVY


class Excerpt(NamedTuple):
    """What one call of the function would do. It takes `results` by reference."""

    inputs: tuple[tuple[Node, str], ...]  # each with the name of the kernel's variable
    results: tuple[tuple[Node, str], ...]
    same: tuple[tuple[Node, Node], ...]  # a select and its branch; a view and the result in it
    dtypes: tuple[tuple[Node, str], ...]  # each with its spelling

    def __repr__(self) -> str:
        """A kernel's key has the text of its excerpts, which the rounds of a loop share."""
        return "Excerpt"


def deepest_chain(nodes: Iterable[Node], links: Collection[Node]) -> int:
    """The most `links` that depend on each other in turn. `nodes` has arguments first."""
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0) + (node in links)
    return max(depths.values(), default=0)
