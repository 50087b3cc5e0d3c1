"""A graph made ready for any target: stripped, named, and marked with the cuts that kernels use.

A program becomes one C++ function, which depends on no shape, dtype or layout. So `generated/` can
hold the very code that every variant runs. A kernel runs the parts of it between cuts.
"""

from collections import Counter
from typing import NamedTuple

from opgen.caching import cached_property
from opgen.hashing import blake2b
from opgen.ir import derive
from opgen.ir.dtypes import FLOAT8
from opgen.ir.graph import Graph
from opgen.ir.integers import COMPARISONS
from opgen.ir.node import Kind, Node, ancestors, arrays
from opgen.ir.rewrite import Stripper
from opgen.ir.structural import STRUCTURAL, Role, mixes, role, structure, unwrap
from opgen.plan.excerpts import deepest_chain, is_long
from opgen.plan.naming import Namer, cpp_spelling, describe, describe_by_use
from opgen.plan.precision import Precision, precision
from opgen.plan.slack import loose_calls

# That of generated packages. Raise it when an earlier release could not run some of them.
FORMAT = 6
# Raise it when old generated code stops working in a way that its graph's digest does not show.
_REVISION = 1
SUFFIXES = {"cpu": ".cpp", "cuda": ".cu"}

_COMBINING = (Role.REDUCTION, Role.SWEEP)
_MOST_CUTS, _LONGEST_CHAIN = 48, 12  # of an ordinary program; the chain is one of reductions
_LITERALS = ("const", "zero", "absent")


def is_literal(node: Node) -> bool:
    return node.op in _LITERALS


def is_pointwise(node: Node) -> bool:
    return not node.host and node.op not in STRUCTURAL and node.op != "input"


def names_a_float(node: Node) -> bool:
    """Whether its second argument is a float type, which the kernel's own must hold."""
    is_real = node.kind is Kind.REAL
    return node.op in ("to_bits", "from_bits") or (is_real and node.op in ("typed", "cast"))


def operands(node: Node) -> list[Node]:
    """The values that an array node computes with."""
    op = structure(node)
    return [unwrap(arg) for arg in (op.values() if op else node.args[node.op == "select" :])]


class CutPoint(NamedTuple):
    """A place where a kernel can take `operands` out of the function, or put `value` in."""

    number: int
    value: Node
    work: Node  # the reduction or view that the kernel carries out here; else the value itself

    @property
    def operands(self) -> list[Node]:
        return [self.value] if is_pointwise(self.work) else operands(self.work)


class Stage(NamedTuple):
    """A program's function, which kernels run from some of its cuts to others."""

    name: str
    values: list[Node]  # what it takes: elements, then host numbers and dtypes
    flags: list[Node]  # the conditions of its selects: constants in any one kernel
    body: list[Node]  # what it computes, in order
    cuts: dict[Node, CutPoint]  # by their values
    results: list[Node]  # reference parameters, or else numbered on from the last cut
    exits: dict[Node, tuple[int, int]]  # where a value is taken out: a number, and which operand
    is_large: bool  # so that kernels do not call it, but hold their own excerpts of it
    precision: Precision


class Program:
    """`prefix` is the name of its function."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.prefix = cpp_spelling(prefix)
        self.dtypes = [output.value.dtype for output in graph.outputs]
        self.fixed_dtypes = [  # besides the arguments', these decide the compute type
            node.args[1]
            for node in arrays(output.value for output in graph.outputs)
            if names_a_float(node)
        ]
        while any(
            node.op in ("typed", "result", "stop_gradient", "surrogate") for node in _all(graph)
        ):
            graph = derive.rewritten(graph, Stripper())
        self.graph = graph
        self.outputs = [
            _as_stored(output.value, dtype) for output, dtype in zip(graph.outputs, self.dtypes)
        ]
        self.nodes = arrays(self.outputs)

    @cached_property
    def leaves(self) -> list[Node]:
        """The array inputs and host values that the array nodes and outputs are computed from."""
        found = dict.fromkeys(node for node in self.graph.inputs)
        used = {arg: None for node in self.nodes if node.op != "input" for arg in node.args}
        used |= dict.fromkeys(self.outputs)
        hosts = [node for node in used if node.host and not is_literal(node)]
        rests = [node for node in self.stage.precision.rests.values() if node not in used]
        return [*(node for node in found if node in used), *hosts, *rests]

    @property
    def examples(self) -> list[Node]:
        """The arrays that a comment may name to speak of a shape, the best first."""
        return [*self.graph.inputs, *self.nodes]

    @cached_property
    def float_inputs(self) -> list[Node]:
        """Those that take part. A NumPy scalar that only gave an attribute its value does not."""
        used = set(ancestors([*self.outputs, *self.dtypes]))
        return [node for node in self.graph.inputs if node.kind is Kind.REAL and node in used]

    @cached_property
    def scatters(self) -> bool:
        return any(node.op == "scatter" for node in self.nodes)

    @cached_property
    def switches(self) -> list[Node]:
        """The host values, other than shapes and dtypes, that a launch plan depends on."""
        roots = [*self.outputs, *self.dtypes, *(output.present for output in self.graph.outputs)]
        found = dict.fromkeys(output.present for output in self.graph.outputs)
        for node in ancestors([*roots, *(node.shape for node in self.nodes)]):
            numeric_host = node.host and node.kind.numeric
            if node.op == "select" and not numeric_host:
                found[node.args[0]] = None
            elif node.kind in (Kind.AXES, Kind.ORDER) and node.op != "attr":
                found |= dict.fromkeys(a for a in node.args if a.kind in (Kind.INT, Kind.AXES))
            elif node.op == "window":
                found[node.args[1]] = None
            elif node.kind is Kind.SHAPE:
                found |= dict.fromkeys(a for a in node.args if a.host and a.kind is Kind.INT)
            elif op := structure(node):
                found |= dict.fromkeys(op.switches())
        return [node for node in found if not is_literal(node)]

    @cached_property
    def switching(self) -> set[Node]:
        """The attributes that `switches` follow from."""
        return {node for node in ancestors(self.switches) if node.op == "attr"}

    @cached_property
    def row_level(self) -> set[Node]:
        """The reductions, and what is made of nothing but those and host values."""
        found: set[Node] = set()
        for node in self.nodes:
            sources = [arg for arg in operands(node) if not arg.host]
            follows = sources and found.issuperset(sources) and role(node) is not Role.SWEEP
            if role(node) is Role.REDUCTION or follows:
                found.add(node)
        return found

    @cached_property
    def _row_uses(self) -> dict[Node, Node]:
        """The row-level values that work on elements computes with, each with one such user."""
        return {
            arg: node
            for node in self.nodes
            if is_pointwise(node) and node not in self.row_level
            for arg in operands(node)
            if is_pointwise(arg) and arg in self.row_level
        }

    @cached_property
    def stage(self) -> Stage:
        # The author's names come in the order of the formula, so the function follows that too.
        live = set(self.nodes)
        named = [node for node in map(unwrap, self.graph.names) if node in live]
        body = _computed(arrays([*named, *self.outputs]))
        cuts = self._cuts(body)
        computed = set(body)
        results = list(dict.fromkeys(map(unwrap, self.outputs)))
        if cuts:
            inner = {cut.work for cut in cuts.values()} - cuts.keys()
            results = [node for node in results if not is_literal(node)]
            used = [arg for node in body for arg in operands(node)] + results
            body = [node for node in body if node not in inner]
        else:
            body = _computed(self.nodes)
            order = {unwrap(node): at for at, node in enumerate(self.outputs)}
            results = sorted(computed.intersection(results), key=order.__getitem__)
            used = [arg for node in body for arg in operands(node)]
        ends = [*cuts, *results, *(node for cut in cuts.values() for node in cut.operands)]
        precise = precision(self._refinable(body), computed, ends)
        used += precise.rests.values()
        values = [arg for arg in dict.fromkeys(used) if arg not in computed and not is_literal(arg)]
        order = {node: at for at, node in enumerate(self.graph.parameters)}
        values.sort(key=lambda node: (node.host, order.get(node, len(order))))
        flags = list(dict.fromkeys(node.args[0] for node in body if node.op == "select"))
        places = [cut.operands for cut in cuts.values()] + [[node] for node in results]
        exits: dict[Node, tuple[int, int]] = {}
        for number, taken in enumerate(places, 1):
            for at, node in enumerate(taken):
                if is_pointwise(node):
                    exits.setdefault(node, (number, at))
        chain = deepest_chain(self.nodes, {n for n in self.nodes if role(n) in _COMBINING})
        is_large = is_long(body) or len(cuts) > _MOST_CUTS or chain > _LONGEST_CHAIN
        return Stage(self.prefix, values, flags, body, cuts, results, exits, is_large, precise)

    def _refinable(self, body: list[Node]) -> list[Node]:
        """The work that `precision` may change, in ways that depend on the rest of the program.

        A backward finds a saved extreme by comparing, so it must repeat the forward's very bits.
        """
        repeated = set(arrays(filter(_compares_arrays, self.nodes)))
        return [node for node in body if is_pointwise(node) and node not in repeated]

    @cached_property
    def fragile_extremes(self) -> set[Node]:
        """Those whose elements `precision` might change in a program that is given the extreme."""
        body = _computed(self.nodes)
        precise = precision([*filter(is_pointwise, body)], set(body), ())
        changed = {*precise.tails, *precise.twofold}
        for node in self.nodes:
            if not changed.isdisjoint(node.args):
                changed.add(node)
        return {node for node in changed if node.op == "reduce" and node.param != "sum"}

    def _cuts(self, body: list[Node]) -> dict[Node, CutPoint]:
        marked = _crossing(self.nodes, self.outputs)
        if marked:
            taken = (arg for node in body if not is_pointwise(node) for arg in operands(node))
            ends = [*self._row_uses, *taken, *map(unwrap, self.outputs)]
            marked -= precision(self._refinable(body), set(body), ends).unbroken
        marked |= self._row_uses.keys()
        work = {node: node for node in body if node in marked or not is_pointwise(node)}
        users = Counter([*(arg for node in body for arg in operands(node)), *self.outputs])
        for node in body:  # a reduction that drops its axes is one cut, not two
            if _drops_axes(node) and users[source := node.args[0]] == 1:
                work[node] = work.pop(source)
        return {node: CutPoint(number, node, work[node]) for number, node in enumerate(work, 1)}

    @cached_property
    def loose(self) -> set[Node]:
        """The calls that the CPU may compute roughly, if only 16-bit results depend on them."""
        if self.stage.is_large:  # Its kernels share one copy of each function.
            return set()
        return loose_calls(self.nodes, self.outputs, operands, self.stage.precision.tails)

    @cached_property
    def fingerprint(self) -> str:
        """Generated code that carries it has exactly the function that this program calls."""
        stage = self.stage
        form = " with cuts" if stage.cuts else ""
        digest = blake2b(f"{_REVISION} {self.prefix}{form}".encode(), digest_size=6)
        groups = [self.outputs, self.leaves]
        if stage.body:
            groups.append([*stage.values, *stage.flags, *stage.cuts, *stage.results])
        if stage.precision.tails:
            marked = stage.precision.twofold | stage.precision.scaled
            groups.append([node for node in stage.body if node in marked])
        if self.loose:
            groups.append([node for node in stage.body if node in self.loose])
        for group in groups:
            digest.update(b"".join(node.digest for node in group) + b";")
        return digest.hexdigest()

    @cached_property
    def names(self) -> dict[Node, str]:
        """The author's names, and one of its own for each value that kernels handle."""
        graph, namer = self.graph, Namer()
        names = {node: namer(node.param[0]) for node in (*graph.parameters, *graph.seeds)}
        for output in graph.outputs:
            names.setdefault(unwrap(output.value), namer(output.name))
        wanted = {unwrap(node): name for node, name in graph.names.items()}
        for output in graph.outputs:  # what is summed into an output is a term of it
            node = unwrap(output.value)
            while node.op in ("sum_to", "rearrange", "to_int"):
                node = unwrap(node.args[0])
                wanted.setdefault(node, f"{output.name}_{'sum' if node.op == 'sum_to' else 'term'}")
        for node in self.nodes:
            if node.op in ("gather", "scatter") and is_pointwise(at := unwrap(node.args[1])):
                wanted.setdefault(at, "where_to" if node.op == "scatter" else "where_from")
        names |= {node: name for node, name in wanted.items() if node.host and node not in names}
        for host, rest in self.stage.precision.rests.items():
            names.setdefault(rest, f"{describe(host, names)}_rest")
        for node in self.nodes:
            if node.op == "rearrange" and unwrap(node.args[0]).op == "input" and node not in names:
                names[node] = wanted.get(node) or describe(node, names)
            elif node not in names and node not in wanted and node in self._row_uses:
                names[node] = namer(describe_by_use(node, self._row_uses[node], names))
            elif node not in names and (
                node in wanted or node in self.stage.exits or role(node) in _COMBINING
            ):
                names[node] = namer(wanted.get(node) or describe(node, names))
        return names

    @cached_property
    def kernel_names(self) -> dict[Node, str]:
        """A large program numbers none, so that the rounds of a loop give the same kernels."""
        if not self.stage.is_large:
            return self.names
        names = {unwrap(node): name for node, name in self.graph.names.items()}
        return names | {node: node.param[0] for node in (*self.graph.parameters, *self.graph.seeds)}


def _computed(nodes: list[Node]) -> list[Node]:
    """All but the inputs, draws and positions, and their views, which are only read."""
    found: dict[Node, None] = {}
    for node in nodes:
        moves = role(node) is Role.VIEW and any(arg in found for arg in operands(node))
        if moves or is_pointwise(node) or role(node) in _COMBINING:
            found[node] = None
    return list(found)


def _crossing(nodes: list[Node], outputs: list[Node]) -> set[Node]:
    """The pointwise values that are used both before and after some reduction or view."""
    earliest: dict[Node, int] = {}
    for node in nodes:
        args = [unwrap(arg) for arg in node.args if not unwrap(arg).host]
        does = role(node)
        step = does in _COMBINING or (does is Role.VIEW and any(map(is_pointwise, args)))
        earliest[node] = max((earliest[arg] for arg in args), default=0) + step
    wanted = [*(arg for node in nodes if mixes(node) for arg in node.args), *outputs]
    first_use = {node: earliest[node] for node in map(unwrap, wanted) if is_pointwise(node)}
    uses = [
        (node, arg)
        for node in filter(is_pointwise, nodes)
        for arg in filter(is_pointwise, operands(node))
    ]
    for node, arg in reversed(uses):
        first_use[arg] = min(first_use.get(arg, first_use[node]), first_use[node])
    return {arg for node, arg in uses if first_use[arg] != first_use[node]}


def _compares_arrays(node: Node) -> bool:
    if node.op in COMPARISONS:
        return not any(arg.host for arg in operands(node))
    return node.op == "cummax" or (node.op == "reduce" and node.param != "sum")


def _drops_axes(node: Node) -> bool:
    """Whether it only takes away the axes of size 1 that a reduction has left."""
    if node.op != "rearrange" or role(node.args[0]) is not Role.REDUCTION:
        return False
    order = node.args[1]
    if order.op == "inverse_order":
        return order.args[0].op in ("along_order", "expand_order")
    return order.op == "squeeze_order"


def _all(graph: Graph) -> list[Node]:
    return arrays(output.value for output in graph.outputs)


def _as_stored(value: Node, dtype: Node) -> Node:
    """A mask goes into a uint8 array as it is, without becoming an int64 on the way.

    A store to a float8 rounds as a cast does, which is too costly to do twice.
    """
    if value.op == "cast" and not value.host and value.args[1] is dtype and dtype.param in FLOAT8:
        return value.args[0]
    is_mask = value.op == "to_int" and value.args[0].kind is Kind.BOOL
    return value.args[0] if is_mask and (dtype.op, dtype.param) == ("const", "uint8") else value
