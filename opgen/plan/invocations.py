"""How a kernel calls the op's generated code for some of its values."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen.ir import dtypes
from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node
from opgen.plan.naming import Namer
from opgen.plan.program import Stage
from opgen.plan.terms import StageResult, Term

TYPES = {Kind.BOOL: "Bool", Kind.INT: "Int", Kind.REAL: "Real"}


class Variable(NamedTuple):
    name: str
    type: str


class Invocation(NamedTuple):
    function: str
    arguments: tuple[str, ...]
    results: tuple[Variable, ...]


class Invoker:
    """`resolve` gives the term that the kernel has in another's place, and `variable` names it."""

    def __init__(
        self,
        evaluate: Evaluator,
        namer: Namer,
        resolve: Callable[[Term], Term],
        variable: Callable[[Term], Variable],
    ) -> None:
        self._evaluate, self._namer = evaluate, namer
        self._resolve, self._variable = resolve, variable

    def invocations(self, calls: Sequence[StageResult]) -> tuple[Invocation, ...]:
        """What computes `calls`, which are in order. Their other arguments have variables."""
        return tuple(map(self._invocation, self._grouped(calls)))

    def _grouped(self, calls: Sequence[StageResult]) -> list[list[StageResult]]:
        """Results of one stage share a call where they agree on its arguments."""
        # Counting from the last use, not from the inputs, brings a stage's results together.
        height: dict[Term, int] = dict.fromkeys(calls, 0)
        for call in reversed(calls):
            for arg in call.args:
                if arg in height:
                    height[arg] = max(height[arg], height[call] + 1)
        groups: dict[tuple[int, str], list[list[StageResult]]] = {}
        for call in sorted(calls, key=lambda call: -height[call]):
            candidates = groups.setdefault((height[call], call.stage.name), [])
            for group in candidates:
                if all(_compatible(call, other) for other in group):
                    group.append(call)
                    break
            else:
                candidates.append([call])
        return [group for candidates in groups.values() for group in candidates]

    def _invocation(self, calls: Sequence[StageResult]) -> Invocation:
        stage: Stage = calls[0].stage
        given = {node: term for call in calls for node, term in call.given.items()}
        made = {call.result: call for call in calls}
        arguments = [self._argument(node, given.get(node)) for node in stage.values]
        arguments += ["true" if self._evaluate.or_none(flag) else "false" for flag in stage.flags]
        results = [
            self._variable(made[node])
            if node in made
            else Variable(self._namer("unused"), TYPES[node.kind])
            for node in stage.results
        ]
        return Invocation(
            stage.name, (*arguments, *(each.name for each in results)), tuple(results)
        )

    def _argument(self, node: Node, term: Term | None) -> str:
        if node.kind is Kind.DTYPE:
            return dtype_literal(self._evaluate.or_none(node))
        if term is None:  # no wanted result depends on it
            return f"{TYPES[node.kind]}({'false' if node.kind is Kind.BOOL else 0})"
        return self._variable(self._resolve(term)).name


def dtype_literal(name: str | None) -> str:
    assert name is None or name in dtypes.KINDS
    return "DType::" + {"bool": "boolean", None: "float64"}.get(name, str(name))


def _compatible(call: StageResult, other: StageResult) -> bool:
    shared = call.given.keys() & other.given.keys()
    return call.result is not other.result and all(call.given[n] is other.given[n] for n in shared)
