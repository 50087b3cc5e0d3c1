"""A graph made ready for any target: stripped, named, and cut into pointwise stages.

A stage is the pointwise work between two reductions. It becomes one C++ function, which depends
on no shape, dtype or layout. So `generated/` can hold the very code that every variant runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opgen.caching import cached_property
from opgen.hashing import blake2b
from opgen.ir import derive
from opgen.ir.graph import Graph
from opgen.ir.node import Kind, Node, ancestors, arrays
from opgen.ir.rewrite import Stripper
from opgen.ir.structural import STRUCTURAL, Role, mixes, role, structure
from opgen.plan.naming import Namer, cpp_spelling, describe

# Raise it when generated code changes in a way that its graph's digest does not show.
FORMAT = 1
SUFFIXES = {"cpu": ".cpp", "cuda": ".cu"}

_LITERALS = ("const", "zero", "absent")


def unwrap(node: Node) -> Node:
    """The node without its broadcast, which loops and not stages carry out."""
    return node.args[0] if role(node) is Role.BROADCAST else node


def is_literal(node: Node) -> bool:
    return node.op in _LITERALS


def operands(node: Node) -> list[Node]:
    """The values that a pointwise node computes with."""
    return [unwrap(arg) for arg in node.args[node.op == "select" :]]


class Stage(NamedTuple):
    name: str
    values: list[Node]  # what it takes: elements, then host numbers and dtypes
    flags: list[Node]  # the conditions of its selects: constants in any one kernel
    body: list[Node]
    results: list[Node]


class Program:
    """`prefix` starts the names of its stages."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.prefix = cpp_spelling(prefix)
        self.dtypes = [output.value.dtype for output in graph.outputs]
        self.fixed_dtypes = [  # besides the arguments', these decide the compute type
            node.args[1]
            for node in arrays(output.value for output in graph.outputs)
            if node.op in ("typed", "cast") and node.kind is Kind.REAL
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
        return [*(node for node in found if node in used), *hosts]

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
            elif op := structure(node):
                found |= dict.fromkeys(op.switches())
        return [node for node in found if not is_literal(node)]

    @cached_property
    def stages(self) -> list[Stage]:
        pointwise = [n for n in self.nodes if n.op not in STRUCTURAL and n.op != "input"]
        place, exported = self._assign(pointwise)
        levels = sorted(set(place.values()))
        bodies: dict[int, list[Node]] = {level: [] for level in levels}
        for node in pointwise:
            bodies[place[node]].append(node)
        order = {node: at for at, node in enumerate(self.graph.parameters)}
        stored = {unwrap(node): at for at, node in enumerate(self.outputs)}
        stages = []
        for number, (level, body) in enumerate(bodies.items(), 1):
            used = dict.fromkeys(arg for node in body for arg in operands(node))
            values = [arg for arg in used if place.get(arg) != level and not is_literal(arg)]
            values.sort(key=lambda node: (node.host, order.get(node, len(order))))
            flags = list(dict.fromkeys(node.args[0] for node in body if node.op == "select"))
            results = [node for node in body if node in exported]
            results.sort(key=lambda node: stored.get(node, len(stored)))
            name = self.prefix if len(levels) == 1 else f"{self.prefix}_{number}"
            stages.append(Stage(name, values, flags, body, results))
        return stages

    def _assign(self, pointwise: Sequence[Node]) -> tuple[dict[Node, int], set[Node]]:
        """Each node's stage, which is that of its first use, and the nodes that leave theirs."""
        members = set(pointwise)
        earliest: dict[Node, int] = {}
        for node in self.nodes:
            args = [unwrap(arg) for arg in node.args if not unwrap(arg).host]
            does = role(node)
            step = does is Role.REDUCTION or (does is Role.VIEW and any(a in members for a in args))
            earliest[node] = max((earliest[arg] for arg in args), default=0) + step
        wanted = [arg for node in self.nodes if mixes(node) for arg in node.args]
        exported = {unwrap(node) for node in (*wanted, *self.outputs)} & members
        place = {node: earliest[node] for node in exported}
        for node in reversed(pointwise):
            for arg in operands(node):
                if arg in members:
                    place[arg] = min(place.get(arg, place[node]), place[node])
        exported |= {
            arg
            for node in pointwise
            for arg in operands(node)
            if arg in members and place[arg] != place[node]
        }
        return place, exported

    @cached_property
    def stage_of(self) -> dict[Node, Stage]:
        return {result: stage for stage in self.stages for result in stage.results}

    @cached_property
    def fingerprint(self) -> str:
        """Generated code that carries it has exactly the functions that this program calls."""
        digest = blake2b(f"{FORMAT} {self.prefix}".encode(), digest_size=6)
        groups = [self.outputs, self.leaves]
        groups += [[*stage.values, *stage.flags, *stage.results] for stage in self.stages]
        for group in groups:
            digest.update(b"".join(node.digest for node in group) + b";")
        return digest.hexdigest()

    @cached_property
    def names(self) -> dict[Node, str]:
        """The author's names, and one of its own for each value that passes between stages."""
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
        names |= {node: name for node, name in wanted.items() if node.host and node not in names}
        for node in self.nodes:
            if node.op == "rearrange" and unwrap(node.args[0]).op == "input" and node not in names:
                names[node] = wanted.get(node) or describe(node, names)
            elif node not in names and (
                node in wanted or node in self.stage_of or role(node) is Role.REDUCTION
            ):
                names[node] = namer(wanted.get(node) or describe(node, names))
        return names


def _all(graph: Graph) -> list[Node]:
    return arrays(output.value for output in graph.outputs)


def _as_stored(value: Node, dtype: Node) -> Node:
    """A mask goes into a uint8 array as it is, without becoming an int64 on the way."""
    is_mask = value.op == "to_int" and value.args[0].kind is Kind.BOOL
    return value.args[0] if is_mask and (dtype.op, dtype.param) == ("const", "uint8") else value
