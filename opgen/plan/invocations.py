"""How a kernel calls the op's generated code for some of its values."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from opgen.ir import dtypes
from opgen.ir.evaluate import Evaluator
from opgen.ir.node import Kind, Node, walk
from opgen.ir.structural import unwrap
from opgen.plan.excerpts import Excerpt
from opgen.plan.naming import Namer
from opgen.plan.program import Stage
from opgen.plan.terms import StageResult, Term

TYPES = {Kind.BOOL: "Bool", Kind.INT: "Int", Kind.REAL: "Real"}


class Variable(NamedTuple):
    name: str
    type: str


class Invocation(NamedTuple):
    function: str
    cuts: tuple[str, ...]  # what it puts in and takes out; empty for a function without cuts
    arguments: tuple[str, ...]
    results: tuple[Variable, ...]
    excerpt: Excerpt | None = None  # what `function` is, for a large program


class _Run(NamedTuple):
    """One call of the function, in which each node stands for one term."""

    values: dict[Node, Term]
    made: dict[Node, StageResult]

    def agrees(self, values: Mapping[Node, Term]) -> bool:
        return all(self.values.get(node, term) is term for node, term in values.items())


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
        return tuple(self._invocation(calls[0].stage, run) for run in self._runs(calls))

    def _runs(self, calls: Sequence[StageResult]) -> list[_Run]:
        """Each result joins the first run that agrees with it, from that of its arguments on."""
        runs: list[_Run] = []
        home: dict[Term, int] = {}
        for call in calls:
            values = {node: self._resolve(term) for node, term in call.given.items()}
            at = max((home.get(term, 0) for term in values.values()), default=0)
            values[call.result] = call
            while at < len(runs) and not runs[at].agrees(values):
                at += 1
            if at == len(runs):
                runs.append(_Run({}, {}))
            runs[at].values.update(values)
            runs[at].made[call.result] = call
            home[call] = at
        return runs

    def _invocation(self, stage: Stage, run: _Run) -> Invocation:
        if stage.is_large:
            return self._excerpt(stage, run)
        arguments = [self._argument(node, run.values.get(node)) for node in stage.values]
        read = {n.args[0] for n in self._needed(run) if _is_select(n)} if stage.flags else ()
        flags = [flag in read and self._evaluate(flag) for flag in stage.flags]
        arguments += ["true" if flag else "false" for flag in flags]
        made = {node: self._variable(call) for node, call in run.made.items()}
        if not stage.cuts:
            results = [
                made.get(node) or Variable(self._namer("unused"), TYPES[node.kind])
                for node in stage.results
            ]
            arguments += [each.name for each in results]
            return Invocation(stage.name, (), tuple(arguments), tuple(results))
        cuts: list[tuple[tuple[float, ...], str]] = []
        for node, term in run.values.items():
            if node in made:
                number, piece = stage.exits[node]
                place = f"{number}, {piece}" if piece else number
                cuts.append(((number, piece), f"wanted<{place}>({made[node].name})"))
            elif node in stage.cuts:
                number = stage.cuts[node].number
                cuts.append(((number, math.inf), f"given<{number}>({self._variable(term).name})"))
        texts = tuple(text for _, text in sorted(cuts))
        return Invocation(stage.name, texts, tuple(arguments), tuple(made.values()))

    def _excerpt(self, stage: Stage, run: _Run) -> Invocation:
        needed = self._needed(run)
        makers: dict[Term, Node] = {call: node for node, call in run.made.items()}
        taken = {node: term for node, term in run.values.items() if node not in run.made}
        given = {node: self._variable(term) for node, term in taken.items() if term not in makers}
        made = {node: self._variable(call) for node, call in run.made.items()}
        same = {
            n: unwrap(self._evaluate.taken(n)) for n in needed if _is_select(n) and n not in taken
        }
        same |= {node: makers[term] for node, term in taken.items() if term in makers}
        excerpt = Excerpt(
            tuple((node, each.name) for node, each in given.items()),
            tuple((node, each.name) for node, each in made.items()),
            tuple(same.items()),
            tuple((n, self._argument(n, None)) for n in needed if n.kind is Kind.DTYPE),
        )
        arguments = tuple(each.name for each in (*given.values(), *made.values()))
        name = self._namer(f"{stage.name}_excerpt")
        return Invocation(name, (), arguments, tuple(made.values()), excerpt)

    def _needed(self, run: _Run) -> list[Node]:
        """What its results depend on. The flag of any other would only make more variants."""

        def needs(node: Node) -> Iterable[Node]:
            is_given = node in run.values and node not in run.made
            return () if is_given else map(unwrap, self._evaluate.live_args(node))

        return walk(run.made, needs)

    def _argument(self, node: Node, term: Term | None) -> str:
        if node.kind is Kind.DTYPE:
            return dtype_literal(self._evaluate.or_none(node))
        if term is None:  # no wanted result depends on it
            return f"{TYPES[node.kind]}({'false' if node.kind is Kind.BOOL else 0})"
        return self._variable(term).name


def _is_select(node: Node) -> bool:
    return node.op == "select" and not node.host


def dtype_literal(name: str | None) -> str:
    assert name is None or name in dtypes.NAMED
    return "DType::" + {"bool": "boolean", None: "float64"}.get(name, str(name))
