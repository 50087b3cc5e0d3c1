"""Has the kernel that finishes a row's reductions also compute what later kernels make of them.

A later kernel then loads `rstd`, say, where each of its threads would have divided a sum and taken
a root for each row that it meets.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opgen.ir.node import walk
from opgen.ir.sizes import example
from opgen.plan.flow import Flow
from opgen.plan.schedule import Kernel
from opgen.plan.terms import (
    Access,
    Computed,
    Expression,
    Reduction,
    Scalar,
    StageResult,
    Store,
    Term,
    Var,
    temporary,
    volume,
)


class _Origin(NamedTuple):
    """Where a term comes from."""

    loops: frozenset[Var] = frozenset()
    homes: frozenset[Kernel] = frozenset()  # of the reductions that it needs


class _Mover:
    def __init__(self, kernels: Sequence[Kernel], real: str) -> None:
        self._real = real
        stores = [(store, k) for k in kernels for store in (*k.stores, *k.row_stores)]
        self._written = {store.target.source for store, _ in stores}
        read = {term for kernel in kernels for term in kernel.reads.values()}
        self._exports = {s.target: (s, home) for s, home in stores if s.target in read}
        self._moved: dict[Term, Access] = {}

    def relieve(self, kernel: Kernel) -> None:
        flow, origins = Flow(kernel), dict[Term, _Origin]()
        for term in flow.terms:
            args = [flow.resolve(arg) for arg in term.args]
            if isinstance(term, Access):
                if term in self._exports or term.source not in self._written:
                    homes = [self._exports[term][1]] if term in self._exports else []
                    origins[term] = _Origin(frozenset(term.strides), frozenset(homes))
            elif isinstance(term, Scalar | Expression | StageResult) and all(
                arg in origins for arg in args
            ):
                loops = frozenset(loop for arg in args for loop in origins[arg].loops)
                origins[term] = _Origin(loops, frozenset(h for a in args for h in origins[a].homes))
        places: dict[Term, Kernel] = {
            term: home
            for term, origin in origins.items()
            if isinstance(term, Computed) and (home := _place(origin, kernel))
        }
        sinks: list[Store | Reduction] = [*kernel.reduces, *kernel.stores, *kernel.row_stores]
        outermost = [t for t in flow.needed([sink.value for sink in sinks], places) if t in places]
        found = {term: self._move(term, kernel, places[term]) for term in outermost}
        kernel.reads.update(found)

    def _move(self, term: Term, reader: Kernel, home: Kernel) -> Access:
        if term not in self._moved:
            for each in walk([term], lambda each: each.args if isinstance(each, Computed) else ()):
                if isinstance(each, Reduction):
                    export = reader.reads[each]
                    assert isinstance(export, Access)
                    store, source = self._exports[export]
                    home.reads[each] = store.value if source is home else export
                    home.needs |= {} if source is home else {source: None}
            target = self._moved[term] = temporary(term.name, term.kind, self._real, home.rows)
            home.row_stores.append(Store(target, term, home.rows))
        return self._moved[term]

    def drop_unread(self, kernels: Sequence[Kernel]) -> None:
        read = {term for kernel in kernels for term in Flow(kernel).terms}
        for target, (store, home) in self._exports.items():
            if target not in read:
                home.row_stores.remove(store)


def _place(origin: _Origin, reader: Kernel) -> Kernel | None:
    """The one of the homes that has a row for each value, and that can wait for the others."""
    waited_for = walk((need for home in origin.homes for need in home.needs), lambda k: k.needs)
    fitting = [
        home
        for home in reader.needs
        if home in origin.homes and home not in waited_for and origin.loops == set(home.rows)
    ]
    shared = example(volume(origin.loops)) < example(volume(reader.space))
    return fitting[-1] if fitting and shared else None


def compute_at_home(kernels: Sequence[Kernel], real: str) -> list[Kernel]:
    """Changes the kernels, and gives them in launch order."""
    mover = _Mover(kernels, real)
    for kernel in reversed(kernels):
        if kernel.needs:
            mover.relieve(kernel)
    mover.drop_unread(kernels)
    return walk(kernels, lambda kernel: kernel.needs)
