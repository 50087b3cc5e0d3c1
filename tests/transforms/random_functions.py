"""Random NumPy functions, and the rule that their fused forms are held to.

A function is grown one step at a time on real arrays, and keeps only the steps that NumPy accepts.
Each value has a bound on its rounding error. A step that turns rounding into another answer, such
as a comparison, is given only values that NumPy computes bit for bit.
"""

import random
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16, finfo

import opgen

INTS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NAMES = {"np": np, "bfloat16": bfloat16, "bool": np.bool_}
NAMES |= {name: getattr(np, name) for name in (*INTS, "float16", "float32", "float64")}
SHAPES = [(4, 6), (4, 6), (4, 6), (6,), (4, 1)]
REALS = [0, 1, -1, 0.1, -0.1, 0.3, 0.5, 0.7, 2.5, -3, 7, 1 / 3, 100.1, 257, 2049, 2**24]
NUMBERS = [
    *["0", "1", "2", "3", "5", "-1", "-7", "10", "257", "2049", "2**24 + 1", "2**63 + 7", "True"],
    *["0.1", "0.3", "0.5", "-0.1", "2.5", "100.1", "2.0**24", "p", "p", "a.shape[0]"],
    *["a.shape[-1] ** 2", "a.size ** 2 // 7", "float32(0.1)", "float16(0.3)", "float64(0.7)"],
    *["uint8(200)", "int8(-3)", "int64(2**24 + 1)", "uint64(2**63 + 7)", "int32(5)"],
]
# `x` is an array, and `y` and `z` are arrays or numbers.
DECISIONS = [
    *(
        f"{a} {op} {b}"
        for op in ("<", "<=", ">", ">=", "==", "!=", "//", "%")
        for a, b in ("xy", "yx")
    ),
    *(f"np.{name}(x)" for name in ("floor", "ceil", "rint", "trunc", "sign", "isfinite")),
    *(f"x.astype({name})" for name in (*INTS, "bool")),
    *["np.where(x > y, x, z)", "np.where(x, y, 2)", "np.logical_and(x, y)", "x == x.max()"],
]
REPEATABLE = [
    *(f"{a} {op} {b}" for op in "+-*/&|" for a, b in ("xy", "yx")),
    *["-x", "~x", "abs(x)", "x * x", "x ** 2", "np.square(x)", "np.sqrt(abs(x))"],
    *["np.minimum(x, y)", "np.maximum(y, x)", "np.clip(x, y, z)", "x.clip(y)", "x.clip(max=y)"],
    *["x.max(-1, keepdims=True)", "np.min(x, 0)", "x.T.T", "x[None].max(0)", "np.ones_like(x)"],
    *["np.concatenate(np.split(x, 2, -1)[::-1], -1)", "np.concatenate([x, y]).max(0)"],
    *(f"x.astype({name})" for name in FLOATS),
]
OTHERS = [
    *["x ** 3", "x ** 5", "x ** y", "2 ** x", "np.reciprocal(x)", "np.tanh(x)", "np.hypot(x, y)"],
    *["x.sum(-1, keepdims=True)", "x.sum()", "x.mean(0)", "np.log1p(abs(x))"],
]


class Value(NamedTuple):
    name: str
    array: Any
    exact: bool  # NumPy's bits follow from IEEE 754 alone
    error: Any  # how far rounding may have moved it


class Case(NamedTuple):
    source: str
    arguments: list
    results: list


def is_float(array):
    return array.dtype.name in FLOATS


def wide(array):
    return np.asarray(array).astype(np.float64)


def random_array(rng, dtype, shape):
    if dtype in INTS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = [low, high, high // 2 + 8, 4097, 2**24 + 1, 2**53 + 1, 200, 100, -100]
        pool = [
            n for n in [*range(-3, 8), *(edges if rng.random() < 0.7 else ())] if low <= n <= high
        ]
    else:
        pool = [0, 1] if dtype == "bool" else [x for x in REALS if x < 6e4 or dtype != "float16"]
    return np.array(rng.choices(pool, k=int(np.prod(shape))), NAMES[dtype]).reshape(shape)


def is_defined(template, x, result):
    """NumPy leaves a float outside an int's range, and the reciprocal of an int 0, to the CPU."""
    if "astype" in template and is_float(x) and result.dtype.name in INTS:
        limits = np.iinfo(result.dtype)
        return bool(np.all((wide(x) > limits.min - 1) & (wide(x) < limits.max)))
    return "reciprocal" not in template or bool(np.all(x != 0))


def rounding_error(template, operands, scope, result, epsilon):
    """The result's own rounding, and how far it moves with each operand's."""
    error = 4 * epsilon * np.abs(wide(result)) + 1e-7
    plain = {key: wide(eval(value.name, scope)) for key, value in operands.items()}
    centre = wide(eval(template, NAMES | plain))
    for key, value in operands.items():
        slack = value.error + 2 * epsilon * np.abs(plain[key])
        moved = (eval(template, NAMES | plain | {key: plain[key] + s * slack}) for s in (1, -1))
        error = error + np.maximum(*(np.abs(wide(each) - centre) for each in moved))
    if ".sum" in template or ".mean" in template:
        error = error + 8 * eval(
            template, {"x": operands["x"].error + epsilon * np.abs(plain["x"])}
        )
    return error


def random_case(seed, steps=10):
    rng = random.Random(seed)
    kinds = [
        rng.choice(group) for group in (FLOATS + INTS, INTS, [*FLOATS, *INTS, "bool"], FLOATS[:3])
    ]
    arrays = [random_array(rng, kind, rng.choice(SHAPES)) for kind in kinds]
    number = rng.choice([0.1, 0.3, 2.0**24, 2.5])
    scope = NAMES | dict(zip("abcd", arrays), p=number)
    values = [Value(name, array, True, 0) for name, array in zip("abcd", arrays)]
    lines = []
    while len(lines) < steps:
        group = rng.choice([DECISIONS, DECISIONS, REPEATABLE, REPEATABLE, REPEATABLE, OTHERS])
        template = rng.choice(group)
        usable = [value for value in values if value.exact or group is not DECISIONS]
        operands = {"x": rng.choice(usable)}
        for key in "yz":
            literal = Value(f"({rng.choice(NUMBERS)})", None, True, 0)
            operands[key] = rng.choice([literal, rng.choice(usable)])
        operands = {key: value for key, value in operands.items() if key in _words(template)}
        text = "".join(operands[w].name if w in operands else w for w in _words(template))
        try:
            with np.errstate(all="ignore"):
                result = eval(text, scope)
                if not is_defined(template, operands["x"].array, result):
                    continue
                exact, error = True, 0
                if is_float(result):
                    if not np.all(np.abs(wide(result)) < 1e30):
                        continue
                    exact = group is not OTHERS and all(each.exact for each in operands.values())
                    # Beside a float32 array, what NumPy computes in float64 may be a float32.
                    epsilon = max(float(finfo(result.dtype).eps), 2**-23)
                    error = 2 * epsilon * np.abs(wide(result))
                    if group is not DECISIONS or "where" in template:
                        stepped = "np.where(x0 > y0, x, z)" if "x > y" in template else template
                        error = _error(stepped, operands, scope, result, epsilon)
        except (TypeError, ValueError, OverflowError, AttributeError, IndexError):
            continue
        if result.shape in (*SHAPES, (), (1,)) and np.all(np.isfinite(error)):
            name = f"v{len(lines)}"
            lines.append(f"    {name} = {text}\n")
            scope[name] = result
            values.append(Value(name, result, exact, error))
    names = ", ".join(value.name for value in values[4:])
    return Case(
        f"def f(a, b, c, d, p):\n{''.join(lines)}    return {names}\n",
        [*arrays, number],
        values[4:],
    )


def _error(template, operands, scope, result, epsilon):
    if "where" in template:
        return sum(each.error for each in operands.values()) + 2 * epsilon * np.abs(wide(result))
    return rounding_error(template, operands, scope, result, epsilon)


def _words(template):
    return re.split(r"(\w+)", template)


def agrees(value, fused):
    """Ints and bools are equal, and floats are so up to rounding."""
    if fused.shape != value.array.shape:
        return False
    if not is_float(value.array) and not is_float(fused):
        return fused.tolist() == value.array.tolist()
    with np.errstate(all="ignore"):
        slack = value.error
        if is_float(fused):
            limits = finfo(fused.dtype)
            slack = (
                slack
                + float(limits.eps) * np.abs(wide(value.array))
                + float(limits.smallest_subnormal)
            )
            overflows = np.abs(wide(value.array)) + slack > float(limits.max)
            if is_float(value.array):
                slack = np.where(overflows, np.inf, slack)
        return bool(np.all(np.abs(wide(fused) - wide(value.array)) <= slack))


def outcome(case, backend):
    """Checks the rule, and gives the number of results that agree with no warning at their line."""
    scope = dict(NAMES)
    exec(compile(case.source, "<random>", "exec"), scope)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", opgen.TraceWarning)
        results = opgen.fuse(scope["f"], backend=backend)(*case.arguments)
    warned = [each.lineno for each in caught if each.category is opgen.TraceWarning]
    assert len(warned) == len(set(warned))
    doubtful, count = set(), 0
    for at, (line, value, fused) in enumerate(
        zip(case.source.splitlines()[1:], case.results, results), 2
    ):
        if at in warned or doubtful & set(_words(line)):
            doubtful.add(value.name)
            continue
        types = [np.asarray(each).dtype.name for each in case.arguments]
        assert agrees(value, np.asarray(fused)), (
            f"{value.name} of {types}\n{case.source}\n{value.array!r}\n{fused!r}"
        )
        count += 1
    return count
