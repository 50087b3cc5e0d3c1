"""The table of pointwise primitives: each one's types, derivative and spelling per target."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import numpy_math as nm


class Typing(enum.Enum):
    REAL = "operands become real"
    NUMBER = "operands are promoted together; bools count as ints"
    COMPARISON = "as NUMBER, with a bool result"
    PREDICATE = "as REAL, with a bool result"
    AS_GIVEN = "the constructor has chosen the operands' kinds"


class Primitive(NamedTuple):
    """One row. A target without a spelling of its own calls a function of the primitive's name.

    Derivatives are formulas, one per argument (`x`, `y`, `z`), of the cotangent `g` and the result
    `out`; None stands for zero. One of the form `where(c, v, 0)` stays exactly 0 where `c` fails,
    whatever it is later multiplied by.
    """

    name: str
    evaluate: Callable[..., Any]  # on NumPy values; also names the function in NumPy source
    derivatives: tuple[str | None, ...]
    typing: Typing = Typing.REAL
    cost: int = 1  # rough vector instructions, to choose between keeping and recomputing
    operator: str | None = None  # in formulas and NumPy source
    cpp: str | None = None  # its operator in C++, where that differs; "" for a function call
    cuda: str | None = None
    public: bool = True  # formulas may call it by name


def _operator(
    name: str,
    symbol: str,
    evaluate: Callable[..., Any],
    derivatives: tuple[str | None, ...],
    typing: Typing = Typing.NUMBER,
    **more: Any,
) -> Primitive:
    return Primitive(name, evaluate, derivatives, typing, operator=symbol, public=False, **more)


def _function(name: str, evaluate: Callable[..., Any], *derivatives: str) -> Primitive:
    return Primitive(name, evaluate, derivatives, cost=16)


_FLAT: tuple[None] = (None,)
_FLAT2: tuple[None, None] = (None, None)
_SHARED = "where(x == y, 0.5 * g, g)"

_ROWS = [
    _operator("add", "+", np.add, ("g", "g")),
    _operator("subtract", "-", np.subtract, ("g", "-g")),
    _operator("multiply", "*", np.multiply, ("g * y", "g * x")),
    _operator("negative", "-", np.negative, ("-g",)),
    _operator("divide", "/", np.divide, ("g / y", "-(g / y * out)"), Typing.REAL, cost=4),
    _operator("floor_divide", "//", np.floor_divide, _FLAT2, cpp="", cost=40),
    _operator("remainder", "%", np.remainder, ("g", "-(g * (x // y))"), cpp="", cost=40),
    _operator(
        "pow",
        "**",
        nm.power,
        (
            "where(y != 0, g * y * x ** (y - 1), 0)",
            "where((x != 0) | (y < 0), g * out * log(x), 0)",
        ),
        Typing.REAL,
        cpp="",
        cost=60,
    ),
    # Multiplying g first keeps a zero cotangent zero where x * x overflows.
    Primitive("square", np.square, ("2 * g * x",), public=False),
    Primitive("cube", nm.cube, ("3 * g * x * x",), cost=2, public=False),
    _operator("less", "<", np.less, _FLAT2, Typing.COMPARISON),
    _operator("less_equal", "<=", np.less_equal, _FLAT2, Typing.COMPARISON),
    _operator("greater", ">", np.greater, _FLAT2, Typing.COMPARISON),
    _operator("greater_equal", ">=", np.greater_equal, _FLAT2, Typing.COMPARISON),
    _operator("equal", "==", np.equal, _FLAT2, Typing.COMPARISON),
    _operator("not_equal", "!=", np.not_equal, _FLAT2, Typing.COMPARISON),
    _operator("logical_and", "&", np.logical_and, _FLAT2, Typing.AS_GIVEN, cuda="&&"),
    _operator("logical_or", "|", np.logical_or, _FLAT2, Typing.AS_GIVEN, cuda="||"),
    _operator("logical_not", "~", np.logical_not, _FLAT, Typing.AS_GIVEN, cpp="!"),
    _operator("bitwise_and", "&", np.bitwise_and, _FLAT2, Typing.AS_GIVEN),
    _operator("bitwise_or", "|", np.bitwise_or, _FLAT2, Typing.AS_GIVEN),
    _operator("invert", "~", np.invert, _FLAT, Typing.AS_GIVEN),
    _operator("left_shift", "<<", np.left_shift, _FLAT2, Typing.AS_GIVEN, cpp=""),
    _operator("right_shift", ">>", np.right_shift, _FLAT2, Typing.AS_GIVEN, cpp=""),
    Primitive("bitwise_xor", np.bitwise_xor, _FLAT2, Typing.AS_GIVEN, public=False),
    Primitive("where", np.where, (None, "where(x, g, 0)", "where(x, 0, g)"), Typing.AS_GIVEN),
    Primitive(
        "minimum",
        np.minimum,
        (f"where(x > y, 0, {_SHARED})", f"where(x < y, 0, {_SHARED})"),
        Typing.NUMBER,
    ),
    Primitive(
        "maximum",
        np.maximum,
        (f"where(x < y, 0, {_SHARED})", f"where(x > y, 0, {_SHARED})"),
        Typing.NUMBER,
    ),
    Primitive(
        "clip",
        nm.clip,
        (
            "where((x < y) | (x > z), 0, g)",
            "where((x < y) & (y <= z), g, 0)",
            "where((x > z) | (z < y), g, 0)",
        ),
        Typing.NUMBER,
    ),
    Primitive("abs", np.abs, ("g * sign(x)",), Typing.NUMBER),
    Primitive("sign", np.sign, _FLAT, Typing.NUMBER),
    Primitive("floor", np.floor, _FLAT),
    Primitive("ceil", np.ceil, _FLAT),
    Primitive("rint", np.rint, _FLAT),
    Primitive("trunc", np.trunc, _FLAT),
    Primitive("copysign", np.copysign, ("g * sign(x) * copysign(1, y)", None)),
    Primitive("isnan", np.isnan, _FLAT, Typing.PREDICATE),
    Primitive("isinf", np.isinf, _FLAT, Typing.PREDICATE),
    Primitive("isfinite", np.isfinite, _FLAT, Typing.PREDICATE),
    Primitive("sqrt", np.sqrt, ("0.5 * g / out",), cost=6),
    Primitive("rsqrt", nm.rsqrt, ("-0.5 * g * out / x",), cost=10),
    _function("exp", np.exp, "g * out"),
    _function("exp2", np.exp2, "g * log(2) * out"),
    _function("expm1", np.expm1, "g * exp(x)"),
    _function("log", np.log, "g / x"),
    _function("log2", np.log2, "g / log(2) / x"),
    _function("log1p", np.log1p, "g / (1 + x)"),
    _function("sin", np.sin, "g * cos(x)"),
    _function("cos", np.cos, "-(g * sin(x))"),
    _function("tan", np.tan, "g * (1 + out ** 2)"),
    _function("asin", np.arcsin, "g * rsqrt((1 - x) * (1 + x))"),
    _function("acos", np.arccos, "-(g * rsqrt((1 - x) * (1 + x)))"),
    _function("atan", np.arctan, "g / (1 + x ** 2)"),
    _function(
        "atan2",
        np.arctan2,
        "g * (y / hypot(x, y)) / hypot(x, y)",
        "-(g * (x / hypot(x, y)) / hypot(x, y))",
    ),
    _function("sinh", np.sinh, "g * cosh(x)"),
    _function("cosh", np.cosh, "g * sinh(x)"),
    _function("tanh", np.tanh, "g * (4 * sigmoid_slope(2 * x))"),
    _function("asinh", np.arcsinh, "g / hypot(x, 1)"),
    _function("acosh", np.arccosh, "g / (sqrt(x - 1) * sqrt(x + 1))"),
    _function("atanh", np.arctanh, "g / ((1 - x) * (1 + x))"),
    _function("erf", nm.erf, "g * (2 / sqrt(pi)) * exp(-(x ** 2))"),
    _function("erfc", nm.erfc, "g * (-2 / sqrt(pi)) * exp(-(x ** 2))"),
    _function("hypot", np.hypot, "g * (x / out)", "g * (y / out)"),
    _function(
        "xlogy",
        nm.xlogy,
        "where((x == 0) & (y <= 0), 0, g * log(y))",
        "where((x == 0) & (y == 0), 0, g * x / y)",
    ),
    _function("sigmoid", nm.sigmoid, "g * sigmoid_slope(x)"),
    _function("logaddexp", np.logaddexp, "g * sigmoid(x - y)", "g * sigmoid(y - x)"),
    # sigmoid(x) * sigmoid(-x), for the price of one exp.
    Primitive(
        "sigmoid_slope", nm.sigmoid_slope, ("-(g * out * tanh(0.5 * x))",), cost=16, public=False
    ),
]

PRIMITIVES = {row.name: row for row in _ROWS}

# NumPy's names for the functions that formulas may call.
ALIASES = {
    "arcsin": "asin",
    "arccos": "acos",
    "arctan": "atan",
    "arctan2": "atan2",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "absolute": "abs",
    "fabs": "abs",
}
