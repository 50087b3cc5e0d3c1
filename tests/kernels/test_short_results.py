"""A kernel with 16-bit results takes short cuts, and stays within 1 ULP for every input."""

import math

import ml_dtypes
import numpy as np
import pytest

import opgen
from benchmarks.activations import ACTIVATIONS, Activation, arguments, exact, flat

HALVES = [np.float16, ml_dtypes.bfloat16]
QUICK = [Activation("gelu", {}), Activation("mish", {})]
SMOOTH = ("gelu", "geglu", "bias_gelu", "glu", "mish", "silu", "swiglu", "softplus", "log_sigmoid")
SMOOTH += ("tanh", "elu", "celu")
FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "sqrt", "where", "maximum", "floor")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erfc": np.vectorize(math.erfc),
}
LOOSE = ["x * sigmoid(x)", "sqrt(exp(x / 2))", "maximum(erfc(x / 3), 0.1) ** 2"]
STRICT = [
    "exp(x) - 2",
    "sigmoid(x) - 0.75",
    "sqrt(exp(x / 4) + x + 200)",
    "where(sigmoid(x) > 0.9, x, 0)",
    "floor(4 * sigmoid(x) + 0.3)",
    "(sigmoid(x) ** 3) ** 3",
    "sigmoid(x) * (sigmoid(-x) - 0.3)",
]


def every(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    return x[np.isfinite(x.astype(np.float32))]


def assert_within_1_ulp(found, wanted):
    info, wanted = ml_dtypes.finfo(found.dtype), np.asarray(wanted, np.float64)
    fits = abs(wanted) < float(info.max)
    size = np.maximum(abs(wanted[fits]), float(info.smallest_normal))
    place = 2 ** (np.floor(np.log2(size)) - info.nmant)
    assert (abs(found[fits].astype(np.float64) - wanted[fits]) / place).max() < 1


def op_of(formula, outputs="[y]"):
    return opgen.loads(f"inputs: [x]\noutputs: {outputs}\nbackward: none\nforward: y = {formula}")


def cases():
    for each in ACTIVATIONS:
        if each.op in SMOOTH:
            marks = () if each in QUICK else (pytest.mark.exhaustive, pytest.mark.sweep)
            yield pytest.param(each, marks=marks, id=str(each))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", list(cases()))
def test_an_activation_and_its_gradient_for_every_input(activation, dtype):
    x = every(dtype)
    arrays = arguments(activation.op, x[abs(x.astype(np.float32)) < 1e30])
    wanted = exact(activation, [each.astype(np.float32) for each in arrays])
    op, options = getattr(opgen.ops, activation.op), {**activation.attrs, "backend": "cpu"}
    y = op(*arrays, **options)
    assert_within_1_ulp(flat(y), wanted.value)
    assert_within_1_ulp(flat(op.grad(*arrays, np.ones_like(y), **options)), wanted.gradient)


@pytest.mark.parametrize("formula", [*LOOSE, *STRICT])
def test_a_call_is_loose_only_where_nothing_magnifies_its_error(formula):
    op, x = op_of(formula), every(np.float16)
    assert ("<LOOSE>(" in opgen.show(op, x, target="cpu")) == (formula in LOOSE)
    x = x[abs(x) < 100]
    with np.errstate(all="ignore"):
        wanted = eval(formula, FUNCTIONS | {"x": np.float64(x)})
    assert_within_1_ulp(op(x, backend="cpu"), wanted)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_wider_result_gets_no_short_cut(target):
    def is_short(op, dtype):
        return "#define OPGEN_SHORT_RESULTS" in opgen.show(op, np.ones(9, dtype), target=target)

    assert is_short(op_of(LOOSE[0]), np.float16)
    assert not is_short(op_of(LOOSE[0]), np.float32)
    assert not is_short(op_of(LOOSE[0], "{y: {dtype: float32}}"), np.float16)


@pytest.mark.parametrize("length", [2048 + 59, (6 << 20) + 59])  # the longer goes around the cache
def test_a_subnormal_bfloat16_result_is_kept_in_any_lane(length):
    x = np.resize(np.float32([1, -1.5, 1.004, 1.012, 3]), length)
    x[::67] *= 2.0**-130
    found = op_of("-x", "{y: {dtype: bfloat16}}")(x, backend="cpu")
    assert np.array_equal(found.view(np.uint16), (-x).astype(found.dtype).view(np.uint16))
