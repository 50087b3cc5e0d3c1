"""Seeded random formulas of lookups, scans and reductions, on arrays of small whole numbers.

Their arithmetic is exact in float32, so every back end must agree on each tie.
"""

import math
import random

import numpy as np
from indexing_cases import case

SIZES = (1, 2, 3, 4, 6, 9, 12, 20, 37, 64)


class _Formula:
    def __init__(self, seed):
        self.random, self.shapes, self.lines = random.Random(seed), {}, []
        shape = tuple(self.random.choice(SIZES) for _ in range(self.random.randint(1, 3)))
        self.values = [(self.input(shape), shape)]

    def input(self, shape, *bounds):
        name = f"{'i' if bounds else 'x'}{len(self.shapes)}"
        self.shapes[name] = (shape, *bounds) if bounds else shape
        return name

    def thinned(self, shape, axis=None, size=None):
        """Some of its sizes as 1, and perhaps another size along one axis."""
        found = [self.random.choice((n, n, 1)) for n in shape]
        if axis is not None:
            found[axis] = size
        return tuple(found)

    def step(self):
        v, shape = self.random.choice(self.values[-2:])
        axis = self.random.randrange(-len(shape), 0)
        kinds = [name for name in dir(self) if name.startswith("make_")]
        text, shape = getattr(self, self.random.choice(kinds))(v, shape, axis, shape[axis])
        if 0 < math.prod(shape) < 20000 and 0 < len(shape) < 5:
            self.lines.append(f"v{len(self.lines)} = {text}")
            self.values.append((f"v{len(self.lines) - 1}", shape))

    def make_product(self, v, shape, axis, n):
        return f"clip({v} * {self.input(self.thinned(shape))}, -9.5, 9.5)", shape

    def make_difference(self, v, shape, axis, n):
        other = self.random.choice([name for name, each in self.values if each == shape])
        return f"abs({v} + 0.25) - {other}", shape

    def make_centred(self, v, shape, axis, n):
        return f"{v} - {self.random.choice(['sum', 'max'])}({v}, {axis})", shape

    def make_total(self, v, shape, axis, n):
        return f"sum({v}, {axis})", sized(shape, axis, 1)

    def make_gather(self, v, shape, axis, n):
        size = self.random.choice(SIZES)
        i = self.input(self.thinned(shape, axis, size), -2, n + 2)
        return f"gather({v}, {i}, {axis}, fill={self.random.choice((0, 3))})", sized(
            shape, axis, size
        )

    def make_take(self, v, shape, axis, n):
        own = tuple(self.random.choice(SIZES[:6]) for _ in range(self.random.randint(0, 2)))
        i, rest = self.input(own, -n, n), ", :" * ~axis
        return f"{v}[..., {i}{rest}]", sized(shape, axis, *own)

    def make_slice(self, v, shape, axis, n):
        ends = [self.random.choice((None, self.random.randint(-n, n))) for _ in range(2)]
        step = self.random.choice((1, 1, 1, -1, 2, -3))
        size = len(range(n)[slice(*ends, step)])
        return f"{v}[..., {ends[0]}:{ends[1]}:{step}{', :' * ~axis}]", sized(shape, axis, size)

    def make_shift(self, v, shape, axis, n):
        by = self.random.choice((1, -1, self.random.randint(-n, n), None))
        by = self.input(self.thinned(shape, axis, 1), -n, n + 1) if by is None else by
        return f"shift({v}, {by}, {axis}, fill={self.random.choice((0, 0, 2))})", shape

    def make_window(self, v, shape, axis, n):
        taps = self.input((self.random.choice((2, 3, 9)), *[1] * len(shape)), -3, 4)
        return f"sum(shift({v}, {taps}, {axis}), 0, keepdims=False)", shape

    def make_scatter(self, v, shape, axis, n):
        size = self.random.choice(SIZES)
        i = self.input(self.thinned(shape, axis, self.random.choice((n, n, 1))), -1, size + 1)
        result = self.thinned(shape, axis, size)
        add = self.random.random() < 0.5
        return f"scatter({self.input(result)}, {i}, {v}, {axis}, add={add})", result

    def make_scatter_into(self, v, shape, axis, n):
        size = self.random.choice(SIZES)
        i = self.input(self.thinned(shape, axis, size), -1, n + 1)
        updates = self.input(self.thinned(shape, axis, size))
        return f"scatter({v}, {i}, {updates}, {axis}, add={self.random.random() < 0.5})", shape

    def make_unflatten(self, v, shape, axis, n):
        width = self.random.choice([each for each in range(1, n + 1) if n % each == 0])
        return f"unflatten({v}, {axis}, (-1, {width}))", sized(shape, axis, n // width, width)

    def make_flatten(self, v, shape, axis, n):
        if axis == -1:
            return f"{v}[..., None]", (*shape, 1)
        return f"flatten({v}, {axis})", sized(sized(shape, axis), axis + 1, n * shape[axis + 1])

    def make_concat(self, v, shape, axis, n):
        return f"concat([{v}, 1 - {v}], {axis})", sized(shape, axis, 2 * n)

    def make_scan(self, v, shape, axis, n):
        factor = self.random.choice(("1", None)) or f"sign({self.input(self.thinned(shape))})"
        return f"recur({factor}, {v}, {axis}, reverse={self.random.random() < 0.4})", shape

    def make_cummax(self, v, shape, axis, n):
        return f"cummax({v}, {axis})", shape

    def make_top(self, v, shape, axis, n):
        k = self.random.randint(1, min(n, 32))
        top = f"argtopk({v}, {k}, {axis})"
        return f"gather({v}, {top}, {axis}) + {top}", sized(shape, axis, k)

    def make_position(self, v, shape, axis, n):
        return f"{v} + index({v}, {axis}) - argmax({v}, {axis})", shape


def sized(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis:][1:])


def random_case(seed, steps=4):
    formula = _Formula(seed)
    while len(formula.lines) < steps:
        formula.step()
    return case("; ".join([*formula.lines, formula.values[-1][0]]), **formula.shapes)


def random_arguments(found, seed, dtype=np.float32):
    """Each in a layout of its own."""
    rng, arrays = np.random.default_rng(seed), []
    for array in found.arguments(seed=seed):
        array = np.asarray(array if array.dtype.kind == "i" else np.rint(3 * array).astype(dtype))
        layouts = array, array, array.T.copy().T, np.flip(np.flip(array).copy())
        arrays.append(np.asarray(layouts[rng.integers(len(layouts))]))
    return arrays
