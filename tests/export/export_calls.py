"""Random calls of an exported function, with what the NumPy back end makes of them."""

from typing import Any, NamedTuple

import numpy as np

from opgen.ir import dtypes
from opgen.ir.node import Kind

SMALL = (0, 1, 1, 1, 2, 2, 3, 4, 4, 5, 7, 8, 12, 13, 16, 17, 31, 32, 64, 67)
LARGE = (257, 1024, 4099, 40009, 65536, 300007)
FLOATS = (0.0, 0.25, 0.5, 1.0, 2.0, -1.0)
INTS = (1, 2, 2, 3, 4, 8, 0, -1, -2)
SEED = 2**63 + 12345


class Drawn(NamedTuple):
    sizes: dict
    numbers: list  # the attributes that are arguments
    inputs: list
    expected: Any  # the outputs, or the error


def draw_sizes(entry, rng, large=False):
    """Some are equal to another, or twice it, as many ops require."""
    sizes = {}
    for name in rng.permutation(entry.sizes):
        other = rng.choice([*sizes.values()]) if sizes and rng.random() < 0.3 else None
        sizes[str(name)] = int(rng.choice(SMALL) if other is None else other * rng.choice([1, 2]))
    if large and sizes:
        sizes[str(rng.choice(entry.sizes))] = int(rng.choice(LARGE))
        while np.prod([max(n, 1) for n in sizes.values()], dtype=float) > 2e6:
            name = sorted(sizes, key=sizes.get)[-2]
            sizes[name] = sizes[name] // 3 + 1 if sizes[name] > 2 else 1
    return sizes


def draw_numbers(entry, rng):
    numbers = []
    for each in entry.numbers:
        usual = isinstance(each.default, int | float) and rng.random() < 0.6
        drawn = rng.choice(FLOATS if each.type == "float" else INTS).item()
        drawn = abs(drawn) if each.name == "eps" else drawn  # or its sums would cancel
        numbers.append(entry.order.fixed.get(each.name, each.default if usual else drawn))
    return numbers


def _array(shape, dtype, rng, whole):
    if dtype == "int64":  # Each is different, as a scatter with `unique` needs.
        return rng.permutation(np.prod(shape, dtype=int)).reshape(shape) - rng.integers(2)
    values = rng.integers(-3, 4, shape) if whole else rng.uniform(0.05, 0.95, shape)
    return np.asarray(values > 0.5 if dtype == "bool" else values).astype(dtypes.to_numpy(dtype))


def forward_arguments(entry, sizes, numbers, make):
    """`make` takes an array's shape and kind."""
    order, given = entry.order, dict(zip((each.name for each in entry.numbers), numbers))
    definition = order.operation.definition
    shapes = {name: [sizes.get(n, n) for n in dims] for name, dims in order.shapes.items()}
    inputs = [
        make(tuple(shapes[each.name]), each.kind) if each.name in shapes else each.default
        for each in definition.inputs
    ]
    return [*inputs, *((order.fixed | given)[each.name] for each in definition.attrs)]


def stored(kind, dtype):
    return {Kind.INT: "int64", Kind.BOOL: "bool"}.get(kind, dtype)


def draw_call(entry, dtype, sizes, numbers, rng, whole=False):
    """If the forward refuses the call, a gradient's has no inputs."""
    arguments = forward_arguments(
        entry, sizes, numbers, lambda shape, kind: _array(shape, stored(kind, dtype), rng, whole)
    )
    inputs = [each for each in arguments if isinstance(each, np.ndarray)]
    try:
        with np.errstate(all="ignore"):
            results = entry.forward.run(arguments, None, "numpy", SEED)
            if entry.gradient:
                inputs = []
                cotangents = [_array(r.shape, r.dtype.name, rng, whole) for r in results]
                arguments = entry.gradient.arguments(entry.forward, arguments, results, cotangents)
                inputs = [each for each in arguments if isinstance(each, np.ndarray)]
                results = entry.function.run(arguments, None, "numpy", SEED)
    except (TypeError, ValueError) as error:
        return Drawn(sizes, numbers, [] if entry.gradient else inputs, error)
    inputs = [np.array(each, order="C") for each in inputs]
    return Drawn(sizes, numbers, inputs, [each for each in results if each is not None])


def assert_agree(found, expected, context):
    """Back ends add in different orders, so an error counts against the largest element."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), context
        if theirs.dtype.name not in dtypes.ALL_FLOATS:
            np.testing.assert_array_equal(ours, theirs, str(context))
            continue
        tolerance = {8: 1e-9, 4: 2e-4}.get(theirs.dtype.itemsize, 2e-2)
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        scale = max(np.abs(theirs[np.isfinite(theirs)]).max(initial=0), 1)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale, err_msg=str(context))
