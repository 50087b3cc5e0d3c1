"""Seeded random opdefs, each with a call: attributes, shapes, layouts and dtypes."""

import random
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

# A, B and C are earlier values. U and V have the full shape, whose last axis is even.
# Each form is finite for finite arguments. Only inputs are compared, since rounding could send a
# computed value to the other side.
POINTWISE = """
    A + B; A - B; A * B; -A; A / (2 + B ** 2); A * p + n; A if flag else B; 2 * A; A ** 3 / 9
    tanh(A); sin(A); cos(A); atan(A); erf(A); sigmoid(A); 1 / (1 + exp(-tanh(A))); sqrt(1 + A * A)
    log(1 + exp(sin(A))); exp(cos(A)) - 1; rsqrt(2 + sin(A)); (1.5 + sin(A)) ** cos(B)
    where(x > b, A, B); where((c < 0.25) | (x == 0), A, 1); where(x > 0, log(x), B)
    where(mask, A, B); A * k; where(k % 2 == 0, A, -B); A * (b >= 0.5); abs(x) * A
    maximum(x, b) + A; minimum(c, 0.5) * A; clip(x, -0.75, 1) * A; stop_gradient(A) * B
    A if mode == 'a' else B if mode == 'b' else C; A * size(x) / 50; A if w is None else A * w
"""
STRUCTURAL = """
    sum(U, axis) / 4; sum(U) / 20; mean(U, axis); U - mean(U, axes); sum(U * B, axes) / 8
    max(x, axis) * A; min(x, axes) * A; logsumexp(U, axis); exp(sin(U)) / sum(exp(sin(U)), axes)
    U * rsqrt(mean(U**2, axes) + 1); A * index(x, axis) / 4; sum(b) * A; sum(mask * U, -1)
    expand_dims(sum(U, axis, keepdims=False), axis); mean(mean(U, -1), 0)
    concat(split(U, 2, -1), -1, interleaved=True); concat(split(U, 2, -1, flag), -1)
    concat([split(U, 2, -1)[1] * 2, tanh(split(V, 2, -1)[0])], -1, flag)
    sum(split(U, 2, -1, flag)[0] * split(V, 2, -1)[1], -1); mean(concat([U, V, U], axis), axis)
    split(concat([U, V], axis), 2, axis, flag)[1]
"""
POINTWISE, STRUCTURAL = (re.split(r"; |\n +", each.strip()) for each in (POINTWISE, STRUCTURAL))
HEAD = """\
inputs: {x: {}, b: {}, c: {}, k: {dtype: int}, mask: {dtype: bool}, w: {default: null, along: axis}}
outputs: [y, z]
attrs:
  p: {type: float}
  n: {type: int}
  flag: {type: bool}
  mode: {type: enum, choices: [a, b, c]}
  axis: {type: axis}
  axes: {type: axes}
"""
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


class Case(NamedTuple):
    lines: list
    arrays: dict
    attrs: dict
    rng: np.random.Generator

    @property
    def text(self):
        return HEAD + "forward: |\n" + "".join(f"  {line}\n" for line in self.lines)

    def __str__(self):
        types = {n: a is not None and (a.shape, a.strides, a.dtype) for n, a in self.arrays.items()}
        return "\n".join([*self.lines, str(types), str(self.attrs)])


def laid_out(array, rng):
    """The same shape and dtype, with axes transposed, reversed, spaced out or broadcast."""
    if not array.ndim or rng.random() < 0.3:
        return array
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, -1, 2, -3], array.ndim).tolist()
    room = np.zeros([array.shape[at] * abs(step) for at, step in zip(order, steps)], array.dtype)
    view = room[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    repeated = tuple(slice(1 if rng.random() < 0.1 else None) for _ in order)
    return np.broadcast_to(view[repeated], array.shape)


def random_case(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    rank = choose.choice([0, 1, 1, 2, 2, 2, 3, 3, 4])
    shape = [choose.choice([1, 2, 3, 5]) for _ in range(rank)]
    if rank:
        shape[choose.randrange(rank)] = choose.choice([0, 1, 3, 4, 7, 17, 33, 70, 300][: 11 - rank])
        shape[-1] += shape[-1] % 2
    forms = POINTWISE + STRUCTURAL * 2 * bool(rank)
    names, lines = ["x", "b", "c"], []
    for at in range(choose.randint(2, 7)):
        values = {letter: choose.choice([*names, *names[-2:] * 2]) for letter in "ABCUV"}
        values |= {key: "x" if values[key] == "x" else f"({values[key]} + x)" for key in "UV"}
        lines.append(f"t{at} = {choose.choice(forms).translate(str.maketrans(values))}")
        names.append(f"t{at}")
    lines += [f"y = {names[-1]}", f"z = {' + '.join(choose.sample(names[:-1], 3))}"]

    axis = choose.randrange(-rank, rank) if rank else 0
    some = tuple(choose.sample(range(rank), choose.randint(0, rank)))
    attrs = {"p": choose.uniform(-2, 2), "n": choose.randint(-2, 2), "flag": choose.random() < 0.5}
    attrs |= {"mode": choose.choice("abc"), "axis": axis, "axes": choose.choice([some, some, None])}
    usual = choose.choice(FLOATS + FLOATS[2:])

    def fitting():
        return [size if choose.random() < 0.6 else 1 for size in shape][choose.randint(0, rank) :]

    def floats(sizes):
        values = rng.integers(-32, 33, sizes) / 16  # exact in every type, and with ties
        return np.array(values, usual if choose.random() < 0.85 else choose.choice(FLOATS))

    arrays = {"x": floats(shape), "b": floats(fitting()), "c": floats(fitting())}
    arrays["k"] = np.array(rng.integers(-2, 3, fitting()), choose.choice(["i1", "i4", "i8"]))
    arrays["mask"] = np.array(rng.random(fitting()) < 0.5)
    arrays["w"] = floats(shape[axis]) if rank and choose.random() < 0.7 else None
    laid = {
        name: array if array is None else laid_out(array, rng) for name, array in arrays.items()
    }
    return Case(lines, laid, attrs, rng)
