"""Formulas run as Python, on float64 arrays with a tape for gradients. It uses nothing of opgen."""

import math

import numpy as np


class Value:
    """`pulls` pairs each operand with what takes this value's cotangent to that operand's."""

    __array_ufunc__ = None

    def __init__(self, data, *pulls):
        self.data, self.pulls = np.asarray(data, np.float64), pulls

    def __add__(self, other):
        return pointwise(lambda a, b: (a + b, 1, 1), self, other)

    def __mul__(self, other):
        return pointwise(lambda a, b: (a * b, b, a), self, other)

    def __truediv__(self, other):
        return pointwise(lambda a, b: (a / b, 1 / b, -a / b**2), self, other)

    def __pow__(self, other):
        return pointwise(lambda a, b: (a**b, b * a ** (b - 1), a**b * np.log(a)), self, other)

    def __neg__(self):
        return self * -1

    def __sub__(self, other):
        return self + -lift(other)

    def __rtruediv__(self, other):
        return lift(other) / self

    def __mod__(self, other):
        return self.data % other

    def __gt__(self, other):
        return self.data > lift(other).data

    def __ge__(self, other):
        return self.data >= lift(other).data

    def __eq__(self, other):
        return self.data == lift(other).data

    def __lt__(self, other):
        return lift(other) > self

    __radd__, __rmul__, __hash__ = __add__, __mul__, object.__hash__


def lift(value):
    return value if isinstance(value, Value) else Value(value)


def summed_to(array, shape):
    array = np.sum(array, tuple(range(np.ndim(array) - len(shape))))
    return np.sum(array, tuple(at for at, n in enumerate(shape) if n == 1), keepdims=True)


def pointwise(rule, *operands):
    """`rule` gives the value, and then its slope in each operand."""
    operands = list(map(lift, operands))
    data, *slopes = rule(*(each.data for each in operands))
    pulls = [
        (each, lambda g, slope=slope, each=each: summed_to(g * slope, each.data.shape))
        for each, slope in zip(operands, slopes, strict=True)
    ]
    return Value(data, *pulls)


def moved(move, *operands):
    """Any `move` that only copies elements. Doing it to their numbers tells where each went."""
    flat = np.concatenate([each.data.ravel() for each in operands])
    ends = np.cumsum([each.data.size for each in operands])
    numbers = [np.arange(e - v.data.size, e).reshape(v.data.shape) for v, e in zip(operands, ends)]
    sources = move(*numbers)

    def pull(own):
        return lambda g: np.bincount(sources.ravel(), np.ravel(g), flat.size)[own]

    return Value(flat[sources], *zip(operands, map(pull, numbers)))


def total(v, axis=None, keepdims=True):
    kept = Value(v.data.sum(axis, keepdims=True), (v, lambda g: np.broadcast_to(g, v.data.shape)))
    return kept if keepdims else moved(lambda a: a.squeeze(axis), kept)


def mean(v, axis):
    return total(v, axis) / np.ones_like(v.data).sum(axis, keepdims=True)


def largest(v, axis):
    top = v.data.max(axis, keepdims=True, initial=-np.inf)
    return Value(
        top, (v, lambda g: g * (v.data == top) / np.sum(v.data == top, axis, keepdims=True))
    )


def logsumexp(v, axis):
    found = np.logaddexp.reduce(v.data, axis, keepdims=True)
    return Value(found, (v, lambda g: g * np.exp(v.data - found)))


def split(v, count, axis, interleaved=False):
    def piece(a, at):
        along = np.arange(a.shape[axis])
        return a.take(along[at::count] if interleaved else np.split(along, count)[at], axis)

    return [moved(lambda a, at=at: piece(a, at), v) for at in range(count)]


def concat(pieces, axis, interleaved=False):
    def join(*arrays):
        joined = np.concatenate(arrays, axis)
        return (
            np.stack(arrays, axis % joined.ndim + 1).reshape(joined.shape)
            if interleaved
            else joined
        )

    return moved(join, *pieces)


RULES = {
    "exp": lambda a: (np.exp(a), np.exp(a)),
    "log": lambda a: (np.log(a), np.where(a == 0, 0, 1 / a)),
    "sqrt": lambda a: (a**0.5, 0.5 * a**-0.5),
    "rsqrt": lambda a: (a**-0.5, -0.5 * a**-1.5),
    "sin": lambda a: (np.sin(a), np.cos(a)),
    "cos": lambda a: (np.cos(a), -np.sin(a)),
    "tanh": lambda a: (np.tanh(a), np.cosh(a) ** -2),
    "atan": lambda a: (np.arctan(a), 1 / (1 + a * a)),
    "erf": lambda a: (np.vectorize(math.erf, "d")(a), np.exp(-a * a) * 2 / math.pi**0.5),
    "sigmoid": lambda a: (1 / (1 + np.exp(-a)), 0.25 * np.cosh(a / 2) ** -2),
    "abs": lambda a: (abs(a), np.sign(a)),
    "maximum": lambda a, b: (np.maximum(a, b), np.heaviside(a - b, 0.5), np.heaviside(b - a, 0.5)),
    "minimum": lambda a, b: (np.minimum(a, b), np.heaviside(b - a, 0.5), np.heaviside(a - b, 0.5)),
    "clip": lambda a, low, high: (np.clip(a, low, high), (low <= a) & (a <= high), 0, 0),
    "where": lambda c, a, b: (np.where(c, a, b), 0, c, 1 - c),
}
FUNCTIONS = {name: lambda *args, rule=rule: pointwise(rule, *args) for name, rule in RULES.items()}
FUNCTIONS |= {
    "sum": lambda v, *axis, keepdims=True: total(v, *axis, keepdims=keepdims and bool(axis)),
    "mean": mean,
    "max": largest,
    "min": lambda v, axis: -largest(-v, axis),
    "logsumexp": logsumexp,
    "expand_dims": lambda v, axis: moved(lambda a: np.expand_dims(a, axis), v),
    "stop_gradient": lambda v: Value(v.data),
    "index": lambda v, axis: np.indices(v.data.shape)[axis],
    "size": lambda v: v.data.size,
    **{"split": split, "concat": concat},
}


def run(lines, values):
    """Every name's value after these statements."""
    names = FUNCTIONS | values
    exec("\n".join(lines), names)
    return names


def cotangents(seeds):
    """That of each value behind the (output, cotangent) pairs."""
    order, found = {}, {}

    def visit(value):
        if value not in order:
            for operand, _ in value.pulls:
                visit(operand)
            order[value] = None

    for value, seed in seeds:
        visit(value)
        found[value] = found.get(value, 0) + np.float64(seed)
    for value in reversed(order):
        for operand, pull in value.pulls:
            found[operand] = found.get(operand, 0) + pull(np.asarray(found[value]))
    return found
