"""Formulas that index, regroup, scan and rank, each beside what NumPy or a plain loop gives."""

from typing import Any, NamedTuple

import numpy as np

import opgen

LOWEST, HIGHEST = -(2**63), 2**63 - 1


class Case(NamedTuple):
    """In `shapes`, an int input has (shape, low, high)."""

    formula: str
    expected: Any
    shapes: dict

    def op(self):
        inputs = ", ".join(
            f"{name}: {{dtype: {'int' if is_int(shape) else 'float'}}}"
            for name, shape in self.shapes.items()
        )
        lines = self.formula.split("; ")
        body = "".join(f"  {line}\n" for line in [*lines[:-1], f"y = {lines[-1]}"])
        return opgen.loads(f"inputs: {{{inputs}}}\noutputs: [y]\nforward: |\n{body}")

    def arguments(self, dtype=np.float64, seed=0):
        rng = np.random.default_rng(seed)
        return [
            rng.integers(shape[1], shape[2], shape[0])
            if is_int(shape)
            else rng.uniform(-1, 1, shape).astype(dtype)
            for shape in self.shapes.values()
        ]


def is_int(shape):
    return bool(shape) and isinstance(shape[0], tuple)


def gather(v, i, axis, fill=np.nan):
    axis, i = axis % v.ndim - v.ndim, np.asarray(i)
    rest = list(v.shape)
    rest[axis] = 1
    shape = np.broadcast_shapes(tuple(rest), i.shape)
    i, result = np.broadcast_to(i, shape), np.empty(shape, v.dtype)
    for at in np.ndindex(shape):
        source = [n % size if size else 0 for n, size in zip(at[-v.ndim :], v.shape)]
        source[axis] = i[at]
        result[at] = v[tuple(source)] if 0 <= i[at] < v.shape[axis] else fill
    return result


def shift(v, by, axis, fill=0):
    axis = axis % v.ndim - v.ndim
    return gather(v, np.arange(v.shape[axis]).reshape(-1, *[1] * ~axis) - by, axis, fill)


def scatter(base, i, v, axis, add=False):
    axis = axis % base.ndim - base.ndim
    rest = list(base.shape)
    rest[axis] = 1
    _, i, v = np.broadcast_arrays(np.empty(rest), i, v)
    result, hit = base.copy(), set()
    for at in np.ndindex(v.shape):
        slot = [n % size if size else 0 for n, size in zip(at[-base.ndim :], base.shape)]
        slot[axis] = i[at]
        if 0 <= i[at] < base.shape[axis]:
            slot = tuple(slot)
            result[slot] = v[at] + (result[slot] if add or slot in hit else 0)
            hit.add(slot)
    return result


def recur(a, b, axis, reverse=False):
    a, h = (np.moveaxis(each, axis, 0) for each in np.broadcast_arrays(a, b))
    h, step = h.copy(), -1 if reverse else 1
    for t in range(len(h))[::step][1:]:
        h[t] += a[t] * h[t - step]
    return np.moveaxis(h, 0, axis)


def top(v, k, axis):
    return np.take(np.argsort(-v, axis, kind="stable"), range(k), axis)


def softmax(v, axis=-1):
    return np.exp(v) / np.exp(v).sum(axis, keepdims=True)


def case(formula, expected=None, **shapes):
    """Without `expected`, the formula is also Python, over the loops above and NumPy."""

    def evaluated(*arrays):
        names = {**vars(np), **_LOOPS, **dict(zip(shapes, arrays))}
        *statements, last = formula.split("; ")
        exec("\n".join(statements), names)
        return eval(last, names)

    return Case(formula, expected or evaluated, shapes)


def _keeping(function):
    return lambda v, axis=None, keepdims=None: function(
        v, axis, keepdims=axis is not None if keepdims is None else keepdims
    )


_LOOPS = {
    **{function.__name__: function for function in (gather, shift, recur, softmax)},
    **{name: _keeping(getattr(np, name)) for name in ("sum", "mean", "max", "argmax", "argmin")},
    **{name: _keeping(getattr(np, name)) for name in ("any", "all")},
    "scatter": lambda base, i, v, axis, add=False, unique=False: scatter(base, i, v, axis, add),
    "argtopk": top,
    "cummax": np.maximum.accumulate,
    "size": np.size,
    "concat": np.concatenate,
    "index": lambda v, axis: np.indices(v.shape)[axis],
    "unflatten": lambda v, axis, sizes: v.reshape(
        *v.shape[: axis % v.ndim], *sizes, *v.shape[axis % v.ndim + 1 :]
    ),
    "flatten": lambda v, axis: v.reshape(
        *v.shape[: axis % v.ndim], -1, *v.shape[axis % v.ndim + 2 :]
    ),
}

ROWS, CUBE = (5, 44), (3, 21, 20)
CASES = {
    "rows of a table": case("t[i]", t=(11, 40), i=((3, 7), -11, 11)),
    "rows with a fill": case("gather(t, i, 0, fill=2) * 3", t=(11, 40), i=((9, 1), -3, 14)),
    "elements of rows": case("gather(x, i, -1, fill=0)", x=ROWS, i=((5, 19), -5, 50)),
    "shared columns": case("exp(x)[..., i]", x=ROWS, i=((2, 9), 0, 44)),
    "indices of indices": case("x[i[j]]", x=ROWS, i=((7,), 0, 5), j=((9,), 0, 7)),
    "two lookups": case("x[:, j][i]", x=ROWS, i=((7,), 0, 5), j=((19,), 0, 44)),
    "a target's loss": case("gather(log(softmax(x)), i, -1, fill=0)", x=ROWS, i=((5, 1), -1, 44)),
    "a lookup of totals": case("sum(x, -1)[i] * 2", x=ROWS, i=((9,), 0, 5)),
    "a norm of rows": case("e = t[i]; e / sum(e * e, -1)", t=(11, 40), i=((7,), 0, 11)),
    "a bag of rows": case("sum(t[i], 1)", t=(11, 40), i=((3, 7), 0, 11)),
    "a lookup of positions": case("(x * index(x, -1))[:, i]", x=ROWS, i=((9,), 0, 44)),
    "a lookup in a concat": case("concat([x, 2 * x], 0)[i]", x=ROWS, i=((9,), 0, 10)),
    "ints in a subscript": case("x[1, ..., -2] + x[-1, :, 3]", x=CUBE),
    "an array moved in front": case("x[1, :, i]", x=CUBE, i=((2, 4), 0, 20)),
    "an array beside an int": case("x[:, i, 2]", x=CUBE, i=((2, 4), 0, 21)),
    "new axes": case("x[:, None, 1:, None] * x[..., None, :1, None]", x=ROWS),
    "differences": case("x[..., 1:] - x[..., :-1]", x=ROWS),
    "every other": case("x[..., ::2] * x[..., 1::2]", x=ROWS),
    "reversed": case("tanh(x)[::-1, ::-1] * x", x=ROWS),
    "wide steps": case("x[1:4, 40:2:-7] ** 2", x=ROWS),
    "an empty slice": case("sum(x[:, 9:3], -1) + x", x=ROWS),
    "cuts": case("a, b, c = split(x, [4, -20], -1); b * c + sum(a, -1)", x=ROWS),
    "shifts": case("shift(x, 3, -1) * shift(exp(x), -1, 0, fill=1)", x=ROWS),
    "a shift of a shift": case("shift(shift(x + 1, 9, -1), -5, -1)", x=ROWS),
    "a shift for each row": case("shift(x, n, -1, fill=-1)", x=ROWS, n=((5, 1), -50, 50)),
    "a shift for each column": case("shift(x, n, 0)", x=ROWS, n=((44,), -6, 6)),
    "a convolution": case(
        "lag = (3 - index(w, -1))[..., None]; "
        "tanh(sum(shift(x[..., None, :], lag, -1) * w[..., None], -2, keepdims=False))",
        x=(2, 3, 37),
        w=(3, 4),
    ),
    "groups": case(
        "g = unflatten(x, -1, (-1, 11)); flatten(g / max(abs(g), -1), -2) * w", x=ROWS, w=(44,)
    ),
    "pairs of groups": case(
        "g = unflatten(x, -1, (-1, 22)); c = flatten(g / max(abs(g), -1), -2); "
        "c[..., ::2] + 3 * c[..., 1::2] * unflatten(c, -1, (-1, 2))[..., 0]",
        x=ROWS,
    ),
    "each element twice": case("flatten(x[..., None] * w, -2) + 1", x=ROWS, w=(2,)),
    "a norm of merged axes": case("f = flatten(x * w, 1); f / sum(f * f, -1)", x=CUBE, w=(20,)),
    "a slice of merged axes": case("flatten(exp(x), 0)[5:50]", x=CUBE),
    "two groupings": case("unflatten(flatten(x + w, 1), 1, (12, 35)) * 2", x=CUBE, w=(20,)),
    "rows set": case("scatter(b, i, v, 0)", b=(11, 40), i=((19, 1), -2, 13), v=(19, 40)),
    "rows added": case(
        "scatter(b, i, v * v, -2, add=True)", b=(11, 40), i=((3, 7, 1), -2, 13), v=(3, 7, 40)
    ),
    "elements added": case(
        "scatter(2 * b, i, v, -1, add=True)", b=(5, 9), i=((5, 44), -2, 11), v=ROWS
    ),
    "a histogram": case("tanh(scatter(b, i, 1, 0))", b=(9,), i=((50,), -2, 11)),
    "distinct rows": case(
        "i = arange(4)[:, None] * 3 - 2; "
        "scatter(scatter(b, i, v, 0, unique=True), i + 3, v, 0, add=True, unique=True)",
        b=(9, 20),
        v=(4, 20),
    ),
    "a running sum": case("recur(1, x * x, -1) + 1", x=ROWS),
    "a running sum down columns": case("recur(1, x, 1, reverse=True)", x=CUBE),
    "a running count": case("recur(1, i, -1) * x", x=ROWS, i=(ROWS, -9, 9)),
    "a recurrence": case("recur(tanh(a), x, -1) * x", a=ROWS, x=ROWS),
    "a recurrence backwards": case("recur(a, x, -1, reverse=True)", a=(5, 1), x=ROWS),
    "a recurrence down columns": case("recur(a, x, 1)", a=CUBE, x=CUBE),
    "both directions": case("recur(a, x, -1) * recur(a, x, -1, reverse=True)", a=ROWS, x=ROWS),
    "two axes": case("recur(1, recur(0.5, x, 0), 1)", x=ROWS),
    "a state read out": case("sum(recur(a, x, 1) * c, -1)", a=CUBE, x=CUBE, c=(21, 20)),
    "a normalised scan": case("h = recur(1, softmax(x), -1); h - mean(h, -1)", x=ROWS),
    "an exclusive scan": case("shift(recur(1, x, -1), 1, -1) + shift(cummax(x, -1), 2, 1)", x=ROWS),
    "a running maximum": case("cummax(x, -1) + cummax(x, 0)", x=ROWS),
    "the largest": case("gather(x, argmax(x, -1), -1) + argmin(x, 0) + argmax(x)", x=ROWS),
    "any and all": case("x * any(x > 0.9, 0) + all(x > -0.97, -1)", x=ROWS),
    "a router": case("softmax(gather(x, argtopk(x, 3, -1), -1))", x=ROWS),
    "the top of columns": case("argtopk(abs(x), 20, 1) * 1.0", x=CUBE),
    "a range": case("x * arange(size(x, -1))[::-1]", x=ROWS),
}
