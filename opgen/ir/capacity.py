"""Bounds on what is compiled or differentiated, so that too much is refused and not waited for."""

from collections.abc import Iterable

from opgen.errors import OverCapacity
from opgen.ir.node import Node, arrays

OPERATIONS = 30_000  # on arrays
REDUCTIONS = 1_000  # with scans
OPERANDS = 2_000  # of one kernel
DIFFERENTIATED = 15_000  # operations, for a compiler: a derivative has about twice as many
ORDER = 64  # of a derivative

_FREE = ("input", "slot", "broadcast", "typed", "result")


def operations(nodes: Iterable[Node]) -> int:
    return sum(not node.host and node.op not in _FREE for node in nodes)


def require_compilable(name: str, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise OverCapacity(
            f"{name} is too large to compile: it has {count:,} {what}, and the limit is {limit:,}. "
            'Divide it into several calls, or run it with backend="numpy"'
        )


def require_differentiable(outputs: Iterable[Node]) -> None:
    if (count := operations(arrays(outputs))) > DIFFERENTIATED:
        raise OverCapacity(
            f"a function of {count:,} operations is too large to differentiate: the limit is "
            f"{DIFFERENTIATED:,}. Each order of a derivative is often twice as large as the last. "
            'Divide it into several calls, or run it with backend="numpy"'
        )


def next_order(order: int) -> int:
    """That of a derivative of something which is a derivative of `order` already."""
    if order >= ORDER:
        raise OverCapacity(f"the order of a derivative is limited to {ORDER}")
    return order + 1
