"""Where JAX's types differ from NumPy's: weak floats, and no 64 bits unless x64 is on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax

from opgen.bridges.jax import sites
from opgen.bridges.jax.primitive import Constant
from opgen.bridges.jax.sites import Site
from opgen.ir import build, derive, dtypes
from opgen.ir.node import WEAK, Kind, Node, walk
from opgen.ir.rewrite import Rewriter, Stripper
from opgen.ir.structural import Role, role
from opgen.runtime.function import Function

# An int that is made by these alone is a position, a count, or one that it was given.
_SELECTING = (
    "input",
    "index",
    "argtopk",
    "to_int",
    "cast",
    "where",
    "select",
    "minimum",
    "maximum",
)


def yielding(function: Function, given: Sequence[Any]) -> Function:
    """The function in which weakly typed floats, like Python's, widen no other array."""
    floats = {
        node: aval
        for node, value in zip(function.graph.parameters, given)
        if not node.host and type(value) is not Constant
        if dtypes.name_of((aval := jax.typeof(value)).dtype) in dtypes.ALL_FLOATS
    }
    strong = {aval.dtype for aval in floats.values() if not aval.weak_type}
    weak = [node for node, aval in floats.items() if aval.weak_type and strong - {aval.dtype}]
    if not weak:
        return function
    replacements = {node: build.typed(node, WEAK) for node in weak}
    return function.derived(
        ("weak", *weak), lambda: derive.rewritten(function.graph, Rewriter(replacements))
    )


def _may_grow(node: Node) -> bool:
    if node.op == "reduce":
        return node.param == "sum" and node.args[0].op != "to_int"
    moves = role(node) in (Role.VIEW, Role.BROADCAST)
    return not (node.host or moves or node.op in _SELECTING)


@lru_cache(maxsize=4096)
def doubt(site: Site) -> str | None:
    """A warning, if an int64 result that has been given 32 bits might not fit them."""
    function = site.function
    found = sites.specialise(function, site.values).outputs
    for output, wide, narrow in zip(function.graph.outputs, found, site.outputs):
        if wide and narrow and wide[1] != narrow.dtype and output.value.kind is Kind.INT:
            value = Stripper()(output.value)
            ints = walk([value], lambda n: [a for a in n.args if a.kind is Kind.INT and not n.host])
            if any(map(_may_grow, ints)):
                return (
                    f"{function.name}: `{output.name}` is {wide[1]}, which JAX has only with "
                    f"jax_enable_x64, so it keeps its low 32 bits as {narrow.dtype}. To say that "
                    f"this is enough, give the result the type {narrow.dtype}"
                )
    return None
