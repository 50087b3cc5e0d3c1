"""The layout planner of `cpu` and `cuda`: lays out outputs, orders loops and merges them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from opgen.ir import dtypes
from opgen.ir.node import walk
from opgen.ir.sizes import example, happens
from opgen.plan.survey import Region
from opgen.plan.terms import Access, Address, Buffer, Ordered, Reduction, Scan, Store, Term, Var
from opgen.plan.writes import Root, store_at


def arrange(loops: Sequence[Var], accesses: Iterable[Access]) -> list[Var]:
    """`loops` from slowest to fastest, in the order that most of the bytes lie in."""
    votes: dict[tuple[Var, ...], float] = {tuple(loops): 0.5}
    for each in accesses:
        steps = [abs(example(each.strides[n])) if n in each.strides else math.inf for n in loops]
        # A lookup of whole runs lacks the loops of its index, which should be the slowest.
        runs = isinstance(each, Address) and 1 in steps
        if isinstance(each.source, Buffer) and (runs or math.inf not in steps):
            order = tuple(sorted(loops, key=lambda loop: -steps[loops.index(loop)]))
            votes[order] = votes.get(order, 0) + dtypes.ITEM_BYTES[each.source.dtype]
    return list(max(votes, key=votes.__getitem__))


def _lay_out(root: Root, loads: Sequence[Access]) -> None:
    """As with NumPy's ufuncs, an output's axes lie in the order of its inputs'."""
    axis_of = {loop: axis for axis, at in enumerate(root.positions) for loop, _ in at.steps}
    arranged = iter(dict.fromkeys(axis_of[loop] for loop in arrange(list(axis_of), loads)))
    root.buffer.lay_out(
        [next(arranged) if at.steps else axis for axis, at in enumerate(root.positions)]
    )


def _merge_loops(groups: Sequence[list[Var]], accesses: Sequence[Access]) -> None:
    """Makes one loop of any two that always come together and step through memory as one."""

    def merges(outer: Var, inner: Var) -> bool:
        return all((outer in group) == (inner in group) for group in groups) and all(
            happens(each.strides.get(outer, 0) == each.strides.get(inner, 0) * inner.size)
            for each in accesses
        )

    loops = list(dict.fromkeys(loop for group in groups for loop in group))
    for inner in reversed(loops.copy()):
        while inner in loops:
            outer = next((o for o in reversed(loops) if o is not inner and merges(o, inner)), None)
            if outer is None:
                break
            inner.size *= outer.size
            for group in (loops, *groups):
                if outer in group:
                    group.remove(outer)
            for each in accesses:
                each.strides.pop(outer, None)


def plan_layout(roots: Sequence[Root | Store]) -> tuple[list[Store], list[Term]]:
    """The stores, and every term that they need."""
    terms = walk((root.value for root in roots), lambda term: term.args)
    loads = [access for term in terms for access in term.accesses]
    stores = []
    for root in roots:
        if isinstance(root, Root) and root.buffer.strides is None:
            _lay_out(root, loads)
        stores.append(
            root if isinstance(root, Store) else store_at(Region.of(root.buffer), *root[1:])
        )
    groups = [store.space for store in stores]
    groups += [g for term in terms if isinstance(term, Reduction) for g in (term.kept, term.over)]
    groups += [term.over for term in terms if isinstance(term, Ordered)]
    groups += [[term.loop] for term in terms if isinstance(term, Scan)]
    _merge_loops(groups, [*loads, *(store.target for store in stores)])
    return stores, terms
