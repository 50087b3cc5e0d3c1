"""Prints a graph, for one call, as a plain function of NumPy, PyTorch or JAX.

Attributes, shapes and branches are resolved here. What is left is what a person would write by
hand, so an eager peer pays for no interpreter.
"""

from __future__ import annotations

import keyword
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.codegen.printer import Binding, Printer, Text, call, operate
from opgen.ir import build, dtypes, formats, meta
from opgen.ir.node import Kind, Node, walk
from opgen.ir.primitives import PRIMITIVES
from opgen.ir.structural import structure
from opgen.plan.naming import Namer
from opgen.runtime.function import Function
from opgen.tools.bench.dialects import DIALECTS, Dialect
from opgen.tools.bench.moves import Moves, Value, position_of
from opgen.tools.bench.peers import Peer
from opgen.tools.bench.resolved import Resolved

_RESERVED = (*keyword.kwlist, "xp", "np", "jax", "special", "rng", "real", "device", "key", "slice")
_TYPES = {Kind.INT: "int64", Kind.BOOL: "bool"}


class Formula(NamedTuple):
    source: str
    function: Any
    arguments: list[Any]  # in the peer's own arrays
    given_draws: bool  # whether some of them are masks that the forward drew


class _Printer(Printer):
    def __init__(self, call: Resolved, names: Mapping[Node, str], dialect: Dialect) -> None:
        super().__init__(names, Namer([*_RESERVED, *dialect.helpers, "formula", "draws"]))
        self.resolved, self.call, self.is_constant = call, call.call, call.is_constant
        self.dialect, self.real = dialect, call.real
        self.namespace = dialect.names | {"real": dialect.dtype(self.real)}
        self.helpers: dict[str, str] = {}  # the source of those in use
        self._moves = Moves(call, dialect, self._fill, self._zero)
        self._constants: dict[Node, str] = {}

    def _sources(self, node: Node) -> Sequence[Node]:
        found = position_of(self.resolved, node)
        return found[1:] if found else self.resolved.operands(node)

    def operands(self, node: Node) -> Sequence[Node]:
        """A structural op reshapes its own operands. One that is listed twice gets a variable."""
        args = self._sources(node)
        if not structure(node):
            return args
        return [self.resolved.flat(arg) for arg in args] * (1 + self._moves.repeats_operands(node))

    def _zero(self, like: Node) -> Text:
        return self.array(build.convert(meta.FALSE, like.kind), Text(""))

    def array(self, node: Node, text: Text) -> Text:
        """A constant as a 0-d array, for the functions that take no Python number."""
        if not self.is_constant(node):
            return text
        if node not in self._constants:
            name = self._constants[node] = self.namer("constant")
            value = self.call.value(node)
            self.namespace[name] = self.dialect.constant(value, _TYPES.get(node.kind, self.real))
        return Text(self._constants[node])

    def _fill(self, name: str, *operands: object) -> Text:
        texts = [each if isinstance(each, Text) else Text(str(each)) for each in operands]
        template = self.dialect.templates.get(name)
        if template is None:
            return call(f"xp.{name}", *texts)
        code = template.format(*(text.within(Binding.ATOM) for text in texts))
        self.helpers |= {n: text for n, text in self.dialect.helpers.items() if f"{n}(" in template}
        is_call = template.startswith(("xp.", "jax.", "special.", "rng.", "{0}.", *self.helpers))
        return Text(code, Binding.ATOM if is_call else Binding.SUM)

    def _astype(self, text: Text, dtype: str, how: str = "astype") -> Text:
        name = self.namer(f"as_{dtype}")
        self.namespace[name] = self.dialect.dtype(dtype)
        return self._fill(how, text, name)

    def _widened(self, node: Node, text: Text) -> Text:
        """No library computes with a float8, or promotes it."""
        is_float8 = node.op == "input" and self.call.evaluate(node.dtype) in dtypes.FLOAT8
        return self._astype(text, self.real) if is_float8 else text

    def _narrowed(self, text: Text, dtype: str) -> Text:
        if dtype.startswith(("float8", "float4")):
            top = 2.0**127 if dtype == formats.POWERS_OF_TWO else formats.largest(dtype)
            text = self._fill(
                "clip", text, 1 / top if dtype == formats.POWERS_OF_TWO else -top, top
            )
        return self._astype(text, dtype)

    def _bits(self, op: str, text: Text, dtype: str) -> Text:
        width = dtypes.ITEM_BYTES.get(dtype, 1) * 8
        if op == "from_bits":
            text = self._astype(text, f"int{width}")
            if dtype == "float4_e2m1fn":
                text = operate("&", [text, Text("15")])
            return self._astype(self._astype(text, dtype, "view"), self.real)
        whole = "int64" if width == 64 else f"uint{width}"
        return self._astype(self._astype(self._narrowed(text, dtype), whole, "view"), "int64")

    def spell(self, node: Node, operands: Sequence[Text]) -> Text:
        if self.is_constant(node):
            value = self.call.value(node)
            plain = math.isfinite(value) and node.kind is not Kind.BOOL
            return Text(repr(value), Binding.PREFIX) if plain else self.array(node, Text(""))
        args = self.operands(node)
        operands = [self._widened(arg, text) for arg, text in zip(args, operands)]
        row = PRIMITIVES.get(node.op)
        if row and row.operator and not all(map(self.is_constant, args)):
            return operate(row.operator, operands)
        if node.op == "cube" and args[0] not in self.bound:
            return operate("**", [self.array(args[0], operands[0]), Text("3")])
        arrays = [self.array(arg, text) for arg, text in zip(args, operands)]
        if row:
            return operate(row.operator, arrays) if row.operator else self._fill(node.op, *arrays)
        if op := structure(node):
            shape = self.resolved.shape
            given = zip(arrays, self._sources(node), args)
            values = [Value(text, shape(source), shape(flat)) for text, source, flat in given]
            return self._moves.spell(op, shape(node), values)
        return self._conversion(node, arrays)

    def _conversion(self, node: Node, arrays: Sequence[Text]) -> Text:
        evaluate = self.call.evaluate
        match node.op:
            case "to_real" | "to_int" | "to_bool":
                return self._astype(arrays[0], _TYPES.get(node.kind, self.real))
            case "cast":
                narrowed = self._narrowed(arrays[0], evaluate(node.args[1]))
                return self._astype(narrowed, _TYPES.get(node.kind, self.real))
            case "to_bits" | "from_bits":
                return self._bits(node.op, arrays[0], evaluate(node.args[1]) or "float64")
            case "lookup":
                name, dtype = self.namer("table"), _TYPES.get(node.kind, self.real)
                self.namespace[name] = self.dialect.constant(node.param, dtype)
                return Text(f"xp.asarray({name})[{self._astype(arrays[0], 'int64').code}]")
            case "saturate":
                limits = np.iinfo(node.param or evaluate(node.args[1]))
                bounds = Text(repr(float(limits.min))), Text(repr(float(limits.max)))
                return self._astype(self._fill("clip", arrays[0], *bounds), "int64")
        raise NotImplementedError(f"`{node.op}` has no spelling for a peer")

    def define(
        self,
        name: str,
        parameters: Sequence[str],
        results: Sequence[Node],
        types: Sequence[str] = (),
    ) -> str:
        """Of the results' `types`, only a float8 is too far from the type that they have anyway."""
        statements = self.statements([node for node in results if not self.is_constant(node)], {})
        lines = [f"{each.name} = {each.code}" for each in statements]
        names = [self.array(node, Text(self.bound.get(node, ""))).code for node in results]
        for at, dtype in enumerate(types):
            if dtype in dtypes.FLOAT8:
                names[at] = self._narrowed(self._widened(results[at], Text(names[at])), dtype).code
        lines.append(f"return {', '.join(names)},")
        return "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]) + "\n"


def translate(
    function: Function, arguments: Sequence[Any], peer: Peer, dtype: str, keeping: bool = False
) -> Formula:
    """`arguments` are those of a call on host arrays.

    A gradient's random masks are drawn here, once: the peer's forward would have saved them. A
    forward that is `keeping` returns them after its results.
    """
    real = "float32" if peer.library == "numpy" and dtype != "float64" else dtype
    real = "float32" if real in dtypes.FLOAT8 else real
    resolved = Resolved(function, arguments, real)
    printer = _Printer(resolved, function.program.names, DIALECTS[peer.library](peer))
    outputs = resolved.outputs
    nodes = walk(outputs, printer.operands)
    inputs = [node for node in nodes if node.op == "input" and not printer.is_constant(node)]
    values = [_operand(peer, resolved.given[node], node.kind) for node in inputs]
    randomness = peer.randomness() if any(node.op == "uniform" for node in nodes) else ()
    keys = ["key"] * len(randomness)
    source = ""
    if function.redraws and (saved := _draws(printer, nodes, outputs)):
        source = printer.define("draws", keys, saved) + "\n"
        values += _compiled(source, "draws", printer)(*randomness)
        inputs, keys, randomness = inputs + saved, [], ()
    if keeping:
        outputs = [*outputs, *(n for n in _draws(printer, nodes, outputs) if n not in outputs)]
    types = [each[1] for each in printer.call.specialise().outputs if each]
    text = printer.define("formula", [*map(printer.bind, inputs), *keys], outputs, types)
    formula = _compiled(text, "formula", printer)
    whole = "\n".join([*printer.helpers.values(), source + text])
    return Formula(whole, formula, [*values, *randomness], bool(source))


def _operand(peer: Peer, array: Any, kind: Kind) -> Any:
    array = np.asarray(array)
    return peer.put(array.astype(bool, copy=False) if kind is Kind.BOOL else array)


def _draws(printer: _Printer, nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """The last values that are computed from random draws alone."""
    random: set[Node] = set()
    for node in nodes:
        args = [arg for arg in printer.operands(node) if not printer.is_constant(arg)]
        if node.op == "uniform" or (args and random.issuperset(args)):
            random.add(node)
    used = [arg for node in nodes if node not in random for arg in printer.operands(node)]
    return [node for node in dict.fromkeys([*used, *outputs]) if node in random]


def _compiled(source: str, name: str, printer: _Printer) -> Any:
    # The text holds only this module's spellings, numbers and validated identifiers.
    namespace, source = dict(printer.namespace), "\n".join([*printer.helpers.values(), source])
    exec(compile(source, f"<peer's {name}>", "exec"), namespace)
    return namespace[name]
