"""The activations' exact values and gradients, and the sweep over which errors are counted.

The references use none of opgen. They compute in the next wider float type, in forms that do not
cancel. A gradient is given as its terms, and its error counts against the sum of their sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mpmath
import numpy as np

import opgen

Array = Any
Terms = Sequence[Array]
Curve = Callable[..., tuple[Array, Terms]]  # the value at x, and the terms of the slope


def _sigmoid(x: Array) -> Array:
    return np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def _normal_cdf(x: Array) -> Array:
    if x.dtype == np.float64:
        return np.array([math.erfc(each) / 2 for each in (-x / math.sqrt(2)).tolist()])
    with mpmath.workdps(25):
        exact = (mpmath.ncdf(mpmath.mpf(str(each))) for each in x.clip(-50, 50))
        return np.array([str(each) for each in exact], x.dtype)


def _pi(x: Array) -> Array:
    return 4 * np.arctan(x.dtype.type(1))


def _gelu(x: Array, approximate: str = "none") -> tuple[Array, Terms]:
    if approximate == "none":
        cdf = _normal_cdf(x)
        return x * cdf, [cdf, x * np.exp(-x * x / 2) / np.sqrt(2 * _pi(x))]
    factor, cubic = np.sqrt(8 / _pi(x)), x.dtype.type("0.044715")
    inner = factor * (x + cubic * x**3)
    cdf = _sigmoid(inner)
    return x * cdf, [cdf, x * cdf * _sigmoid(-inner) * factor * (1 + 3 * cubic * x * x)]


def _silu(x: Array) -> tuple[Array, Terms]:
    return x * _sigmoid(x), [_sigmoid(x), x * _sigmoid(x) * _sigmoid(-x)]


def _mish(x: Array) -> tuple[Array, Terms]:
    softplus = np.logaddexp(x, 0)
    return x * np.tanh(softplus), [np.tanh(softplus), x * _sigmoid(x) / np.cosh(softplus) ** 2]


def _elu(x: Array, alpha: float = 1, width: float = 1, scale: float = 1) -> tuple[Array, Terms]:
    value = np.where(x > 0, x, alpha * np.expm1(x / width))
    return scale * value, [scale * np.where(x > 0, 1, alpha * np.exp(x / width) / width)]


def _tanhshrink(x: Array) -> tuple[Array, Terms]:
    # x cosh(x) - sinh(x) has a series of terms with one sign.
    series = sum(2 * n * x ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(1, 10))
    return np.where(abs(x) < 0.75, series / np.cosh(x), x - np.tanh(x)), [np.tanh(x) ** 2]


def _logit(x: Array) -> tuple[Array, Terms]:
    value = np.where(x < 0.25, np.log(x) - np.log1p(-x), 2 * np.arctanh(2 * x - 1))
    return value, [1 / (x * (1 - x))]


def _hardswish(x: Array) -> tuple[Array, Terms]:
    inside = abs(x) < 3
    return x * (x + 3).clip(0, 6) / 6, [np.where(inside, 0.5, x > 0), inside * x / 3]


def _leaky(x: Array, negative_slope: float) -> tuple[Array, Terms]:
    slope = np.where(x > 0, 1, negative_slope)
    return slope * x, [slope]


CURVES: dict[str, Curve] = {
    "celu": lambda x, alpha=1: _elu(x, alpha, alpha),
    "elu": _elu,
    "gelu": _gelu,
    "hardshrink": lambda x: (x * (abs(x) > 0.5), [abs(x) > 0.5]),
    "hardsigmoid": lambda x: ((x + 3).clip(0, 6) / 6, [(abs(x) < 3) / x.dtype.type(6)]),
    "hardswish": _hardswish,
    "hardtanh": lambda x: (x.clip(-1, 1), [abs(x) < 1]),
    "leaky_relu": _leaky,
    "log_sigmoid": lambda x: (-np.logaddexp(-x, 0), [_sigmoid(-x)]),
    "logit": _logit,
    "mish": _mish,
    "relu": lambda x: _leaky(x, 0),
    "relu6": lambda x: (x.clip(0, 6), [(x > 0) & (x < 6)]),
    "selu": lambda x: _elu(x, 1.6732632423543772, scale=1.0507009873554805),
    "sigmoid": lambda x: (_sigmoid(x), [_sigmoid(x) * _sigmoid(-x)]),
    "silu": _silu,
    "softplus": lambda x, beta=1: (np.logaddexp(beta * x, 0) / beta, [_sigmoid(beta * x)]),
    "softshrink": lambda x: (x - x.clip(-0.5, 0.5), [abs(x) > 0.5]),
    "softsign": lambda x: (x / (1 + abs(x)), [1 / (1 + abs(x)) ** 2]),
    "tanh": lambda x: (np.tanh(x), [1 / np.cosh(x) ** 2]),
    "tanhshrink": _tanhshrink,
}
_GATES = {"geglu": "gelu", "swiglu": "silu", "silu_and_mul": "silu", "glu": "sigmoid"}
_HALVED = ("silu_and_mul", "glu")


class Activation(NamedTuple):
    op: str
    attrs: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join([self.op, *(f"{name}={value}" for name, value in self.attrs.items())])


_VARIED: dict[str, list[dict[str, Any]]] = {
    "celu": [{"alpha": 0.3}],
    "gelu": [{}, {"approximate": "tanh"}],
    "leaky_relu": [{"negative_slope": 0.01}],
    "softplus": [{}, {"beta": 0.3}],
}
ACTIVATIONS = [
    Activation(op, attrs)
    for op in sorted([*CURVES, *_GATES, "bias_gelu", "prelu"])
    for attrs in _VARIED.get(op, [{}])
]


def sweep(count: int, dtype: Any = np.float32) -> Array:
    """`count` log-spaced numbers of each sign from each of three ranges. The last has the tails."""
    ranges = (1e-30, 1e30), (1e-2, 10), (1.01, 400 if dtype == np.float32 else 3000)
    sizes = np.concatenate([np.geomspace(low, high, count) for low, high in ranges]).astype(dtype)
    return np.concatenate([-sizes, sizes])


def arguments(op: str, x: Array) -> list[Array]:
    """The op's arrays, in which `x` is what goes through the curve."""
    other = np.random.default_rng(0).uniform(-2, 2, x.size).astype(x.dtype)
    if op == "logit":  # close to 0, to 0.5 and to 1
        return [np.unique(_sigmoid(x[(x > -80) & (x < 16)].astype(np.float64)).astype(x.dtype))]
    if op in _HALVED:
        return [np.concatenate([other, x] if op == "glu" else [x, other])]
    if op == "prelu":
        return [x[None], other]
    return [x, other] if op in (*_GATES, "bias_gelu") else [x]


class Exact(NamedTuple):
    """Each is flat, and the gradients of several arrays follow each other."""

    value: Array
    gradient: Array
    terms: Array  # the sum of the sizes of the gradient's terms


def _wide(x: Array) -> Array:
    return np.ravel(x).astype(np.float64 if x.dtype == np.float32 else np.longdouble)


def _curve(activation: Activation, arrays: Sequence[Array]) -> tuple[Array, Sequence[Terms]]:
    op, (x, *others) = activation.op, map(_wide, arrays)
    if op == "bias_gelu":
        value, terms = _gelu(x + others[0])
        return value, [terms, terms]
    if op == "prelu":
        slope = np.where(x > 0, 1, others[0])
        return slope * x, [[slope], [np.minimum(x, 0)]]
    if op not in _GATES:
        value, terms = CURVES[op](x, **activation.attrs)
        return value, [terms]
    order = slice(None, None, -1 if op == "glu" else 1)
    gate, up = np.split(x, 2)[order] if op in _HALVED else (x, others[0])
    value, terms = CURVES[_GATES[op]](gate)
    return value * up, [[term * up for term in terms], [value]][order]


def exact(activation: Activation, arrays: Sequence[Array]) -> Exact:
    with np.errstate(all="ignore"):
        value, gradients = _curve(activation, arrays)
    stacks = [np.array(terms, value.dtype) for terms in gradients]
    sums, sizes = zip(*((each.sum(0), abs(each).sum(0)) for each in stacks))
    return Exact(value, np.concatenate(sums), np.concatenate(sizes))


def given_output(wanted: Exact, y: Array) -> Exact:
    """The gradient of `sigmoid` takes the output, so it is judged as a function of that."""
    slope = _wide(y) * (1 - _wide(y))
    return Exact(wanted.value, slope, slope)


def flat(arrays: Any) -> Array:
    listed = arrays if isinstance(arrays, tuple | list) else [arrays]
    return np.concatenate([np.ravel(each) for each in listed])


def ulps(found: Array, wanted: Array, size: Array | None = None) -> Array:
    """The errors, in last places of `size` in the type of `found`. A NaN is infinitely wrong."""
    with np.errstate(all="ignore"):
        place = np.spacing(abs(wanted if size is None else size).astype(found.dtype))
        errors = (abs(found - wanted) / place).astype(np.float64)
    return np.where(np.isnan(errors), np.inf, errors)


def percentile(errors: Array) -> float:
    """The 99.9th."""
    return float(np.quantile(errors, 0.999, method="higher"))


def run_opgen(
    activation: Activation, arrays: Sequence[Array], backend: str
) -> tuple[Array, Array, Exact]:
    """The value and the gradient, with what they should be."""
    op, wanted = getattr(opgen.ops, activation.op), exact(activation, arrays)
    y = op(*arrays, **activation.attrs, backend=backend)
    if activation.op == "sigmoid":
        arrays, wanted = [y], given_output(wanted, y)
    gradient = op.grad(*arrays, np.ones_like(y), **activation.attrs, backend=backend)
    return flat(y), flat(gradient), wanted
