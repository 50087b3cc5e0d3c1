"""Builds the pointwise terms that the planner adds to a program, and opens up those of its code."""

from typing import Any

from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node, walk
from opgen.ir.structural import unwrap
from opgen.plan.terms import Expression, StageResult, Term


class ExpressionPool:
    """Equal expressions are one term."""

    def __init__(self, evaluate: Evaluator) -> None:
        self._evaluate = evaluate
        self._made: dict[tuple[Any, ...], Expression] = {}
        self._opened: dict[Term, Term] = {}

    def __call__(
        self, op: str, *operands: Term, name: str = "", kind: Kind = Kind.REAL, param: Any = None
    ) -> Term:
        key = op, kind, repr(param), operands
        if key not in self._made:
            self._made[key] = Expression(op, kind, param, operands, name or _NAMES.get(op, "value"))
        return self._made[key]

    def constant(self, value: Any, kind: Kind = Kind.REAL, name: str = "") -> Term:
        name = name or {0: "zero", 1: "one"}.get(value, "constant")
        return self("const", name=name, kind=kind, param=value)

    def opened(self, term: Term) -> Term:
        """The same value. A result of the op's code becomes expressions of what it is given."""
        if not isinstance(term, StageResult):
            return term
        if term not in self._opened:
            terms = dict(term.given)

            def operands(node: Node) -> list[Node]:
                return [] if node in terms else [*map(unwrap, self._evaluate.live_args(node))]

            for node in walk([term.result], operands):
                if node not in terms:
                    name = term.name if node is term.result else ""
                    terms[node] = self._of(node, [terms[arg] for arg in operands(node)], name)
            self._opened[term] = self.opened(terms[term.result])
        return self._opened[term]

    def _of(self, node: Node, operands: list[Term], name: str) -> Term:
        if node.host:
            return self.constant(self._evaluate.or_none(node), node.kind)
        if node.op == "select":
            return operands[0]
        return self(node.op, *operands, name=name, kind=node.kind, param=node.param)


_NAMES = {
    "add": "total",
    "subtract": "difference",
    "multiply": "product",
    "divide": "ratio",
    "negative": "minus",
    "where": "masked",
    "exp": "growth",
    "exp2": "growth",
    "abs": "magnitude",
    "isfinite": "finite",
    "greater": "any",
}
