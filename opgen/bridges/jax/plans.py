"""A site as the text of a custom call, and the plan that the handler runs for that text.

The text holds the whole function, so that a compiled or exported program works in any process.
Nothing here needs JAX.
"""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from opgen.bridges.jax import sites
from opgen.bridges.jax.sites import Site, Supplied
from opgen.caching import Memo
from opgen.ir import build, dtypes, meta
from opgen.ir.graph import Graph
from opgen.ir.indexing import Scatter
from opgen.ir.node import Kind, Node
from opgen.ir.rewrite import Stripper
from opgen.plan.encoding import pack
from opgen.plan.planner import Plan
from opgen.runtime import executable, host, stored
from opgen.runtime.function import Function
from opgen.runtime.request import Request
from opgen.runtime.seeds import Seeds
from opgen.runtime.views import Layout, View

ON_CPU = -1  # in the place of a GPU's ordinal
# As in runtime/native/xla.c:
_DIGEST_BYTES, _HEAD_WORDS, _SCRATCH_ALIGNMENT = 24, 11, 256
_FORMATS = {Kind.BOOL: "?", Kind.INT: "q", Kind.REAL: "d", Kind.SEED: "Q"}

_executables = Memo[Memo[Any]]()


class CustomCall(NamedTuple):
    """Its operands are the arrays that it reads, and then its numbers."""

    function: Function
    values: Sequence[Any]  # as in a `Site`
    outputs: Sequence[Supplied | None]
    taken: Sequence[int]  # for each operand, its position among the values
    aliases: Sequence[tuple[int, int]] = ()  # an array's position, and the output that replaces it
    falls_back: bool = False  # to NumPy, where a kernel can be neither found nor compiled

    @property
    def numbers(self) -> list[int]:
        return [at for at in self.taken if self.values[at].number]

    @property
    def is_static(self) -> bool:
        """Whether one plan serves all its runs."""
        return not sites.traced_attributes(self.function, self.values)

    def text(self) -> str:
        data = {
            "function": stored.text_of(self.function),
            "values": [vars(each) if type(each) is Supplied else each for each in self.values],
            "outputs": [each and vars(each) for each in self.outputs],
            "taken": self.taken,
            "aliases": self.aliases,
            "falls_back": self.falls_back,
        }
        text = stored.packed(self.function.name, data)
        return stored.digest(text) + text

    def with_numbers(self, values: Sequence[Any], words: Sequence[int]) -> list[Any]:
        """The values, given the bits of each number."""
        values, nodes = list(values), sites.nodes_of(self.function)
        for at, word in zip(self.numbers, words):
            (values[at],) = struct.unpack_from(_FORMATS[nodes[at].kind], pack([word]))
        return values

    def check_outputs(self, found: Sequence[tuple[tuple[int, ...], str] | None]) -> None:
        if list(found) != [each and (each.shape, each.dtype) for each in self.outputs]:
            raise ValueError(
                f"{self.function.name}: a traced attribute changes the shape or the type of a "
                "result; pass a Python value, or name it in `static_argnames`"
            )

    def run(self, given: Sequence[Any], words: Sequence[int], backend: str | None) -> list[Any]:
        """An ordinary call, with NumPy's arrays among the values. Absent results are left out."""
        values, count = self.with_numbers(given, words), len(self.function.parameters)
        seeds = Seeds(each if type(each) is int else 0 for each in values[count:])
        results = self.function.execute(values[:count], None, backend, seeds)
        self.check_outputs([None if y is None else (y.shape, y.dtype.name) for y in results])
        return [each for each in results if each is not None]


def _stored_as(graph: Graph, types: Sequence[str | None]) -> Graph:
    outputs = (
        output._replace(value=build.typed(output.value, meta.dtype(name))) if name else output
        for output, name in zip(graph.outputs, types)
    )
    return graph._replace(outputs=tuple(outputs))


def custom_call(site: Site) -> CustomCall:
    function, found = site.function, sites.specialise(site.function, site.values)
    types = [
        wanted.dtype if wanted and made and wanted.dtype != made[1] else None
        for wanted, made in zip(site.outputs, found.outputs)
    ]
    if any(types):
        function = function.derived(("as", *types), lambda: _stored_as(site.function.graph, types))
    static = not sites.traced_attributes(function, site.values)

    def is_read(node: Node) -> bool:
        """XLA need not compute, or keep, an array that gives only a shape."""
        if node.kind is Kind.SEED:
            return site.draws
        return node in found.live if static else True

    taken = [at for at in site.operands if is_read(site.nodes[at])]
    taken.sort(key=lambda at: site.values[at].number)
    return CustomCall(function, site.values, site.outputs, taken, (), site.backend.on_host is None)


def _value(data: Any) -> Any:
    if isinstance(data, dict):
        return Supplied(tuple(map(int, data["shape"])), str(data["dtype"]), bool(data["number"]))
    return tuple(data) if isinstance(data, list) else data


def read(text: str) -> CustomCall:
    with stored.reading(text[_DIGEST_BYTES:]) as data:
        values, outputs = (list(map(_value, data[name])) for name in ("values", "outputs"))
        function, taken = data["function"], list(map(int, data["taken"]))
        aliases = [(int(at), int(output)) for at, output in data["aliases"]]
        falls_back = bool(data.get("falls_back"))
    return CustomCall(stored.function_of(function), values, outputs, taken, aliases, falls_back)


def _view(operand: Supplied, number: int) -> View:
    """One of XLA's buffers, which are dense and aligned. The address only tells them apart."""
    shape, dtype, strides, _ = Layout.of(operand.shape, dtypes.to_numpy(operand.dtype))
    library: Any = None
    address = (number + 1) * _SCRATCH_ALIGNMENT
    return View(None, library, address, shape, strides, dtype, True, None, None)


def _no_copy(source: View, target: View) -> None:
    raise AssertionError("only a call with `out=` copies")


def _request(custom: CustomCall, values: Sequence[Any]) -> Request:
    function, graph = custom.function, custom.function.graph
    call, specialised = function.prepare(sites.signatures(function, values))
    custom.check_outputs(specialised.outputs)
    arrays = {
        node: _view(value, at)
        for at, (node, value) in enumerate(zip(graph.parameters, values))
        if type(value) is Supplied and not value.number
    }
    out = [each and _view(each, at) for at, each in enumerate(custom.outputs, len(values))]
    for at, output in custom.aliases:
        out[output] = arrays[graph.parameters[at]]
    given = zip(graph.seeds, values[len(graph.parameters) :])
    seeds = {node: value if type(value) is int else 0 for node, value in given}
    memo = _executables.get(function, Memo)
    return Request(call, specialised, function.code, arrays, out, seeds, memo, _no_copy)


def _updates(custom: CustomCall) -> list[tuple[int, int]]:
    """Each array that a result is a scatter into, and that result."""
    graph, found = custom.function.graph, {}
    for output, (result, wanted) in enumerate(zip(graph.outputs, custom.outputs)):
        base = value = Stripper()(result.value)
        while base.op in (Scatter.name, "cast"):
            base = base.args[0]
        at = graph.parameters.index(base) if base in graph.inputs else -1
        if base is not value and at in custom.taken and custom.values[at] == wanted:
            found[at] = output
    return list(found.items())


def _is_safe(custom: CustomCall, plan: Plan) -> bool:
    nodes = custom.function.graph.parameters
    pairs = ((plan.inputs[nodes[at]], plan.outputs[output]) for at, output in custom.aliases)
    return plan.in_place.issuperset(pairs)


def _plan(custom: CustomCall, target: str) -> Plan:
    request, nodes = _request(custom, custom.values), custom.function.graph.parameters
    strides = {node: view.strides for node, view in request.arrays.items()}
    out = [each and each.strides for each in request.out]
    return request.call.plan(target, strides, out, (), [(nodes[at], y) for at, y in custom.aliases])


def planned(custom: CustomCall, target: str) -> tuple[CustomCall, int]:
    """The call with its scatters in place, and the bytes that its temporaries need.

    XLA first copies an array that is still needed, so only a donated one is ever overwritten.
    """
    if not custom.is_static:
        return custom, 0
    in_place = custom._replace(aliases=_updates(custom) if custom.function.program.scatters else ())
    if _is_safe(in_place, plan := _plan(in_place, target)):
        custom = in_place
    else:
        plan = _plan(custom, target)
    sizes = (math.prod(each.shape) * dtypes.ITEM_BYTES[each.dtype] for each in plan.temporaries)
    return custom, sum(size + -size % _SCRATCH_ALIGNMENT for size in sizes)


def bind(custom: CustomCall, text: str, ordinal: int, words: Sequence[int]) -> bytes:
    """Compiles and loads its kernels, and gives a `Binding` of runtime/native/xla.c."""
    request = _request(custom, custom.with_numbers(custom.values, words))
    device: Any = host.CPU
    if ordinal != ON_CPU:
        from opgen.runtime.cuda import driver

        device = driver.get_gpu(ordinal)
    with contextlib.nullcontext() if ordinal == ON_CPU else device:
        ready = executable.find(request, device, [*request.arrays.values(), *request.out])

    if not _is_safe(custom, ready.executable.plan):
        raise ValueError(f"{request.call.name} cannot run in place here; export the program again")
    encoded, nodes = ready.executable.encoded, sites.nodes_of(custom.function)
    slots = {node: at for at, node in enumerate(request.arrays)}
    slots |= {node: at for at, node in enumerate(encoded.arguments, len(encoded.sizes))}
    operands = [(slots[nodes[at]], custom.values[at]) for at in custom.taken]
    results = [(at, each) for at, each in enumerate(custom.outputs, len(request.arrays)) if each]
    wires = [word for at, each in operands + results for word in (at, math.prod(each.shape))]
    filled = executable.slots_of(request, ready, [0] * len(encoded.sizes)).tobytes()
    parts = encoded.data, ready.executable.device, filled
    starts = accumulate(map(len, parts[:-1]), initial=8 * (_HEAD_WORDS + len(wires)))
    head = [ordinal, not custom.is_static, len(operands), len(results), *starts, *wires]
    return b"".join([pack([0]), text[:_DIGEST_BYTES].encode(), pack(head), *parts])
