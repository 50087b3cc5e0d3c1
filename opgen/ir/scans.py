"""The structural ops in which each element follows from the one before it along an axis.

Their gradients shift only the results of scans, by one step. A kernel has that value at hand, so
it needs neither a second read nor a temporary for it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from opgen.ir import meta
from opgen.ir import numpy_math as nm
from opgen.ir.evaluate import Evaluator
from opgen.ir.index_maps import Scanned
from opgen.ir.indexing import Shift
from opgen.ir.node import Node
from opgen.ir.rows import Batch, Builder, Role, Structural

_ONE = meta.const(1.0)


class Sequential(Structural):
    role = Role.SWEEP
    axis: Node

    @property
    def backwards(self) -> Node:
        """Whether it starts at the end of the axis."""
        return meta.FALSE

    def dtype(self) -> Node:
        return meta.plain_dtype(self.kind(), self.values())

    def transpose(self, cotangents: Sequence[Node], at: int) -> Recur:
        """That of the running sum, which says of any scan what results an element reaches."""
        back = meta.host_select(self.backwards, meta.FALSE, meta.TRUE)
        return Recur(_ONE, cotangents[0], self.axis, back)

    @abstractmethod
    def cotangents(self, cotangent: Node, live: Node, build: Builder) -> list[Node]:
        """Those of its values. Where the bool `live` is false, no result that follows counts."""

    def previous(self, build: Builder) -> Node:
        """For each element, the result that it follows from; 0 for the first."""
        step = meta.host_select(self.backwards, meta.const(-1), meta.const(1))
        return build.make(Shift(build.make(self), step, self.axis))

    def _carried_back(self, factor: Node, cotangent: Node, build: Builder) -> Node:
        """Each element's cotangent, with what `factor` passes on from those that follow it."""
        passed = build.formula("a * g", a=factor, g=cotangent)
        later = Recur(factor, passed, self.axis, self.transpose([cotangent], 0).reverse)
        return build.formula("g + later", g=cotangent, later=later.previous(build))


@dataclass(frozen=True)
class Recur(Sequential):
    """`h[t] = factor[t] * h[t - 1] + term[t]`, from `h[0] = term[0]`; or from the other end."""

    name = "recur"
    factor: Node
    term: Node
    axis: Node
    reverse: Node

    @property
    def backwards(self) -> Node:
        return self.reverse

    @property
    def is_sum(self) -> bool:
        factor = self.factor.args[0] if self.factor.op == "broadcast" else self.factor
        return factor.op == "const" and factor.param == 1

    def values(self) -> tuple[Node, ...]:
        return self.factor, self.term

    def linear_values(self) -> tuple[Node, ...]:
        return (self.term,)

    def switches(self) -> tuple[Node, ...]:
        return (self.reverse,)

    def shape(self) -> Node:
        return meta.broadcast_shapes([self.factor.shape, self.term.shape])

    def cotangents(self, cotangent: Node, live: Node, build: Builder) -> list[Node]:
        if self.is_sum:
            return [meta.ZERO, build.make(self.transpose([cotangent], 1))]
        factor = build.formula("where(live, a, 0)", live=live, a=self.factor)
        total = self._carried_back(factor, cotangent, build)
        return [build.formula("g * h", g=total, h=self.previous(build)), total]

    def batched(self, batch: Batch) -> Structural:
        factor, term = map(batch.lifted, self.values())
        return Recur(factor, term, batch.axes(self.axis), self.reverse)

    def index_map(self, evaluate: Evaluator) -> Scanned:
        how = "sum" if self.is_sum else "linear"
        return Scanned(evaluate(self.axis)[0], how, bool(evaluate(self.reverse)))

    def numpy(self) -> partial[Any]:
        return partial(nm.recur)


@dataclass(frozen=True)
class CumMax(Sequential):
    """The running maximum. As in PyTorch, the latest of equal elements gets its gradient."""

    name = "cummax"
    source: Node
    axis: Node

    def values(self) -> tuple[Node, ...]:
        return (self.source,)

    def linear_values(self) -> tuple[Node, ...]:
        return ()

    def shape(self) -> Node:
        return self.source.shape

    def cotangents(self, cotangent: Node, live: Node, build: Builder) -> list[Node]:
        leads = build.formula("(x == top) | isnan(x)", x=self.source, top=self.node())
        total = self._carried_back(build.formula("where(c, 0.0, 1.0)", c=leads), cotangent, build)
        return [build.formula("where(leads, g, 0)", leads=leads, g=total)]

    def batched(self, batch: Batch) -> Structural:
        return CumMax(batch.varying(self.source), batch.axes(self.axis))

    def index_map(self, evaluate: Evaluator) -> Scanned:
        return Scanned(evaluate(self.axis)[0], "max", reverse=False)

    def numpy(self) -> partial[Any]:
        return partial(nm.cummax)
