"""The functions between floats and their bits, and the dtypes that formulas name."""

from __future__ import annotations

from opgen.ir import build, dtypes, formats, meta
from opgen.ir.build import FormulaError
from opgen.ir.node import Kind, Node
from opgen.language import arithmetic


def dtype_argument(function: str, dtype: Node) -> Node:
    """A dtype, which may be given as its name in quotes."""
    if dtype.kind is Kind.TEXT and dtype.op == "const" and dtype.param in dtypes.NAMED:
        return meta.dtype(dtype.param)
    if dtype.kind is not Kind.DTYPE:
        hint = f"write {function}(v, x.dtype) or {function}(v, float16)"
        raise FormulaError(f"`{function}` takes a dtype", hint)
    return dtype


def possible_kinds(dtype: Node) -> set[Kind | None]:
    """What a dtype may hold in some call. None stands for a format that no array has."""
    if dtype.op == "const":
        return {dtypes.KINDS.get(dtype.param)}
    if dtype.op in ("select", "dtype_or"):
        return {kind for each in dtype.args[-2:] for kind in possible_kinds(each)}
    return {Kind(dtype.param) if dtype.op == "dtype_of" else Kind.REAL}


def _format(function: str, dtype: Node) -> Node:
    dtype = dtype_argument(function, dtype)
    if not possible_kinds(dtype) <= {Kind.REAL, None}:
        hint = f"choose from {', '.join(formats.NAMES)}"
        raise FormulaError(f"`{function}` takes a float format", hint)
    return dtype


def to_bits(v: Node, dtype: Node) -> Node:
    real = arithmetic.at_full_width(build.convert(v, Kind.REAL))
    return build.to_bits(real, _format("to_bits", dtype))


def from_bits(i: Node, dtype: Node) -> Node:
    if i is meta.ABSENT or (i := arithmetic.as_int(i)).kind not in (Kind.INT, Kind.BOOL):
        raise FormulaError("`from_bits` takes ints", "declare the input with `dtype: int`")
    return build.from_bits(i, _format("from_bits", dtype))
