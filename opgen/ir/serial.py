"""A graph as plain data, which JSON can hold, and back. Exported programs store it.

Nodes are rows of `[op, parameter, arguments]`, numbered on from the graph's parameters and seeds.
Reading trusts nothing: a row must fit its op's signature, and goes through the op's constructor.
No name of a value travels, so none can reach generated code.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from opgen.hashing import blake2b
from opgen.ir import build, dtypes, meta
from opgen.ir.batch import BatchedRule
from opgen.ir.graph import Check, Graph, Output
from opgen.ir.node import Kind, Node, walk
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.rewrite import Repeat, rebuild
from opgen.ir.shapes import MOST_AXES

MOST_NODES = 200_000
_MOST_ARGUMENTS, _MOST_WRAPPERS = 4096, 256
_MOST_ENTRIES = 4096
_COUNTS = range(2**32)

# A letter for each `Kind`, in capitals for an array. ABSENT, which fits many places, is "n".
_LETTERS = "birtasodec"
_CLASSES = {ord("#"): "[birnBIR]", ord("@"): "[ain]", ord("."): "[^C]"}


class _Tables:
    """The entries that a `lookup` may have."""

    def __contains__(self, entries: Any) -> bool:
        ints = all(_is_among(each, range(-(2**63), 2**63)) for each in entries)
        return 0 < len(entries) <= _MOST_ENTRIES and (ints or {*map(type, entries)} == {float})


# For each op: a pattern of its arguments, the letter of its result where no constructor knows
# that, and the values of its parameter. Stored graphs hold these, so they may only be added to.
_ROWS: list[tuple[Any, ...]] = [
    *((name, "#" * len(row.derivatives), "") for name, row in PRIMITIVES.items()),
    ("zero absent", "", "r"),
    ("select", "b..", ""),
    ("to_real to_int to_bool stop_gradient", "#", ""),
    ("surrogate", "##", ""),
    ("cast saturate typed to_bits from_bits", "#d", ""),
    ("threshold", "[rn]", "r", ["up", "down", "exact"]),
    ("lookup", "[iI]", "", _Tables()),
    ("is_none", ".", ""),
    ("shape_of dtype_of", "[BIR]", ""),
    ("is_choice", "d", "b", [*dtypes.KINDS]),
    ("promote", "d*", ""),
    ("dtype_or", "dd", ""),
    ("broadcast_shapes", "s*", ""),
    ("batch_shape", "s+", "s"),
    ("sample_shape", "s", "s"),
    ("join_shapes", "ss", "s"),
    ("reduced kept", "sa", "s"),
    ("rearranged", "so", "s"),
    ("laid", "sso", "s"),
    ("sized", "sai", "s"),
    ("window", "sa", "s", range(MOST_AXES)),
    ("piece_shape", "sa", "s", range(1, _MOST_ARGUMENTS)),
    ("concat_shape", "abs+", "s"),
    ("fits", "ss", "b"),
    ("ndim", "s", "i"),
    ("size", "sa", "i"),
    ("axis_number", "@", "i"),
    ("axes axis", "@s", "a"),
    ("axes_tuple", "@*", "a"),
    ("batch_axes", "a", "a"),
    ("along_order", "@ss", "o"),
    ("expand_order", "@s", "o"),
    ("squeeze_order", "as", "o"),
    ("move_order", "iis", "o"),
    ("inverse_order batch_order", "os", "o"),
    ("skip_draws", "e", "", _COUNTS),
    ("broadcast sum_to", "#s", ""),
    ("reduce", "#a", "", ["sum", "max", "min"]),
    ("rearrange", "#o", ""),
    ("piece", "#abs+", "", _COUNTS),
    ("concat", "ab#+", ""),
    ("index", "sa", ""),
    ("uniform", "es", "", _COUNTS),
    ("result", "C", "", _COUNTS),
    ("line", "i", "s"),
    ("sliced", "saiii", "s"),
    ("flattened", "sa", "s"),
    ("unflattened", "saii", "s"),
    ("gathered shifted", "sas", "s"),
    ("scattered", "sass", "s"),
    ("top_shape", "sai", "s"),
    ("cut", "isa", "i"),
    ("indexed_ndim", "s", "i", _COUNTS),
    ("indexed_axis", "is", "a", _COUNTS),
    ("filled_axes next_axis", "@s", "a"),
    ("axes_range", "ii", "a"),
    ("slice", "#aiii", ""),
    ("embed", "#aiiis", ""),
    ("regroup", "#as", ""),
    ("gather shift", "#[iI]a", ""),
    ("scatter", "#[iI]#a", "", ["add", "put"]),
    ("argtopk", "#ai", ""),
    ("recur", "##ab", ""),
    ("cummax", "#a", ""),
    ("window_start", "sa", "i"),
]
_SIGNATURES: dict[str, tuple[str, str, Container[Any]]] = {
    op: (pattern.translate(_CLASSES), result, values[0] if values else [None])
    for ops, pattern, result, *values in _ROWS
    for op in ops.split()
}
_ERRORS: dict[str, type[Exception]] = {"ValueError": ValueError, "TypeError": TypeError}


def _letter(node: Node) -> str:
    letter = "n" if node is meta.ABSENT else _LETTERS[node.kind]
    return letter if node.host else letter.upper()


def to_data(graph: Graph, rule_data: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    """`rule_data` describes a written backward. Without it, the graph must have been stripped."""
    numbers = {node: at for at, node in enumerate((*graph.parameters, *graph.seeds))}
    rows, rules = [], dict[Any, int]()

    def parameter(node: Node) -> Any:
        if node.op == "call":
            (rule, count), wrappers = node.param, []
            while isinstance(rule, Repeat | BatchedRule):
                rule, wrapper = rule
                wrappers.append(wrapper)
            return [rules.setdefault(rule, len(rules)), count, *reversed(wrappers)]
        if node.op == "const":
            return [_LETTERS[node.kind], node.param]
        return None if node.op == "dtype_of" else node.param

    def number(root: Node) -> int:
        for node in walk([root], lambda node: [arg for arg in node.args if arg not in numbers]):
            if node not in numbers:
                rows.append([node.op, parameter(node), [numbers[arg] for arg in node.args]])
                numbers[node] = len(numbers)
        return numbers[root]

    outputs = [[number(each.value), number(each.present)] for each in graph.outputs]
    checks = [
        [number(condition), op, text, [[k, number(v)] for k, v in values], hint, error.__name__]
        for condition, op, text, values, hint, error in graph.checks
    ]
    if rules and not rule_data:
        raise ValueError(f"{graph.name} still holds a written backward")
    return {
        "name": graph.name,
        "parameters": [[_letter(node), bool(node.param[1])] for node in graph.parameters],
        "seeds": len(graph.seeds),
        "built_in": [numbers[node] for node in graph.built_in if node in numbers],
        "rules": [rule_data(rule) for rule in rules] if rule_data else [],
        "nodes": rows,
        "outputs": outputs,
        "checks": checks,
    }


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _is_among(value: object, values: Container[Any]) -> bool:
    """A `range` would be searched element by element for anything but an int."""
    return (type(value) is int or type(values) is not range) and value in values


def _text(value: Any) -> str:
    require(type(value) is str, "a text is no string")
    return str(value)


class _Choice(str):
    """A choice of an enum, which generated code names by a digest, even in its comments."""

    def __repr__(self) -> str:
        return f"choice_{blake2b(str.__repr__(self).encode(), digest_size=16).hexdigest()}"

    def isidentifier(self) -> bool:
        return False


def _constant(letter: str, value: Any) -> Node:
    kind = Kind(_LETTERS.index(letter))
    if kind.numeric:
        return meta.const({"b": bool, "i": int, "r": float}[letter](value))
    if kind is Kind.TEXT:
        return meta.literal(_Choice(_text(value)), kind)
    if kind is Kind.DTYPE:
        require(value in dtypes.NAMED, "a dtype is unknown")
        return meta.dtype(value)
    axes = [axis for axis in value if axis is not None or kind is Kind.AXES]
    fine = len(value) <= MOST_AXES and all(type(axis) is int for axis in axes)
    require(fine and kind in (Kind.AXES, Kind.ORDER), "a constant is not of its kind")
    return meta.literal(tuple(value), kind)


def _call(parameter: Sequence[Any], args: Sequence[Node], rules: Sequence[build.Rule]) -> Node:
    at, count, *wrappers = parameter
    fine = _is_among(count, range(1, len(args) + 1)) and len(wrappers) <= _MOST_WRAPPERS
    require(fine and all(arg.kind.numeric for arg in args[:count]), "a `call` is malformed")
    rule = rules[at]
    for each in wrappers:
        rule = Repeat(rule, each) if type(each) is int else BatchedRule(rule, (*map(bool, each),))
    return build.call(rule, args[:count], args[count:])[0].args[0]


def _node(op: str, parameter: Any, args: tuple[Node, ...], rules: Sequence[build.Rule]) -> Node:
    if op == "const":
        return _constant(*parameter)
    if op == "call":
        return _call(parameter, args, rules)
    if op == "is_choice" and args[0].kind is not Kind.DTYPE:
        pattern, result, fits, parameter = "[tn]", "b", True, _Choice(_text(parameter))
    else:
        require(op in _SIGNATURES, f"the operation {op!r:.40} is unknown")
        pattern, result, values = _SIGNATURES[op]
        fits = _is_among(parameter, values)
    letters = "".join(map(_letter, args))
    require(fits and re.fullmatch(pattern, letters), f"a `{op}` has operands of the wrong kind")
    like = Node()
    like.op, like.args, like.param, like.kind = op, args, parameter, Kind(_LETTERS.index(result))
    return rebuild(like, args)


def from_data(data: Any, read_rule: Callable[[Any], build.Rule] = lambda rule: rule) -> Graph:
    """Raises for anything that `to_data` could not have given, though not always ValueError."""
    given, rows, seeds = data["parameters"], data["nodes"], data["seeds"]
    lists = given, range(seeds), data["rules"], data["outputs"], *(row[2] for row in rows)
    small = max(len(rows), len(data["checks"])) <= MOST_NODES
    require(small and max(map(len, lists)) <= _MOST_ARGUMENTS, "it is too large")
    nodes: list[Node] = []
    for at, (letter, optional) in enumerate(given):
        require(letter in [*"BIRbirtae"], "a parameter is of no known kind")
        make = build.array_input if letter.isupper() else meta.attribute
        nodes.append(make(f"arg{at}", Kind(_LETTERS.index(letter.lower())), bool(optional)))
    nodes += [meta.attribute(f"seed{at}", Kind.SEED) for at in range(seeds)]
    parameters, streams = tuple(nodes[: len(given)]), tuple(nodes[len(given) :])
    rules = list(map(read_rule, data["rules"]))

    def node(at: int, letters: str = "") -> Node:
        require(_is_among(at, range(len(nodes))), "it refers to a node that it lacks")
        require(not letters or _letter(nodes[at]) in letters, "a node is of the wrong kind")
        return nodes[at]

    for op, parameter, args in rows:
        nodes.append(_node(op, parameter, tuple(map(node, args)), rules))
    outputs = tuple(
        Output(f"result{at}", node(value, "birnBIR"), node(present, "b"))
        for at, (value, present) in enumerate(data["outputs"])
    )
    checks = tuple(
        Check(
            *(node(condition, "b"), _text(op), _text(text)),
            *(tuple((_text(label), node(at)) for label, at in values), _text(hint), _ERRORS[error]),
        )
        for condition, op, text, values, hint, error in data["checks"]
    )
    name, built_in = _text(data["name"]), tuple(map(node, data["built_in"]))
    require(name and outputs, "it has no name or no result")
    return Graph(name, parameters, streams, outputs, checks, {}, built_in)


def dumps(graph: Graph) -> bytes:
    return json.dumps(to_data(graph)).encode()


def loads(data: bytes) -> Graph:
    return from_data(json.loads(data))
