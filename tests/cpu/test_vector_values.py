"""The operators of Real, Int and Bool in simd.h, against NumPy."""

import numpy as np
import pytest
from vector_harness import (
    COMPILE_ONLY,
    REALS,
    RUNNABLE,
    assert_identical,
    combinations,
    compile_library,
    library,
    loop,
    special_values,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ELEMENTS = {"Real": "Scalar", "Int": "i64", "Bool": "bool"}
EQUALITY = {"a == b": np.equal, "a != b": np.not_equal}
ORDER = {"a < b": np.less, "a <= b": np.less_equal, "a > b": np.greater, "a >= b": np.greater_equal}
BITWISE = {"a & b": np.bitwise_and, "a | b": np.bitwise_or}
ARITHMETIC = {
    "a + b": np.add,
    "a - b": np.subtract,
    "a * b": np.multiply,
    "-a": np.negative,
    "abs(a)": np.abs,
    "sign(a)": np.sign,
    "floor_divide(a, b)": np.floor_divide,
    "remainder(a, b)": np.remainder,
    "where(a < b, a, b)": lambda a, b: np.where(a < b, a, b),
}
# NumPy leaves open which of two zeros is the larger; adding 0 makes them alike.
EXTREMES = {
    "maximum(a, b) + V(0)": lambda a, b: np.maximum(a, b) + 0,
    "minimum(a, b) + V(0)": lambda a, b: np.minimum(a, b) + 0,
    "clip(a, b, V(2)) + V(0)": lambda a, b: np.clip(a, b, 2) + 0,
}
PREDICATES = EQUALITY | ORDER | {"to_bool(a)": lambda a: a != 0}
GROUPS = [
    ("Real", "Real", ARITHMETIC | EXTREMES | {"a / b": np.divide, "copysign(a, b)": np.copysign}),
    ("Int", "Int", ARITHMETIC | EXTREMES | BITWISE | {"~a": np.invert}),
    ("Bool", "Bool", EQUALITY | BITWISE | {"!a": np.invert, "where(a, b, !b)": np.equal}),
    ("Real", "Bool", PREDICATES),
    ("Int", "Bool", PREDICATES),
    ("Bool", "Real", {"to_real(a)": lambda a: a}),
    ("Bool", "Int", {"to_int(a)": lambda a: a}),
]
CASES = [(value, result, *case) for value, result, cases in GROUPS for case in cases.items()]
FOLDS = {"sum": np.sum, "max": np.max, "min": np.min}


def arity(expression):
    return 2 if " b" in expression else 1


def functions():
    for number, (value, result, expression, _) in enumerate(CASES):
        inputs = [(value, ELEMENTS[value])] * arity(expression)
        yield loop(f"case_{number}", expression.replace("V", value), ELEMENTS[result], *inputs)
    for value in ("Real", "Int"):
        for fold in FOLDS:
            element = ELEMENTS[value]
            yield loop(f"{fold}_{value}", f"lane_{fold}(a)", element, (value, element))
    yield loop("run_any", "Bool(any(a))", "bool", ("Bool", "bool"))
    yield "EXPORT run_iota(i64* out, i64 first, i64 step) { store(out, iota(first, step)); }\n"
    yield "EXPORT run_first_lanes(bool* out, i64 count) { store(out, first_lanes(count)); }\n"


SOURCE = "".join(functions())


@pytest.fixture(params=RUNNABLE)
def target(request):
    return request.param


@pytest.fixture(params=REALS)
def lib(request, target):
    return library(SOURCE, target, request.param)


def edge_values(lib, value):
    sizes = [0, 1, 2, 7, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 5, 3**39, 2**63 - 1]
    return {
        "Real": special_values(lib.real),
        "Int": np.array([*sizes, *(-size for size in sizes), -(2**63)]),
        "Bool": np.array([False, True]),
    }[value]


@pytest.mark.parametrize("inputs_type", ELEMENTS)
def test_operators(lib, inputs_type):
    for number, (value, result, expression, reference) in enumerate(CASES):
        if value == inputs_type:
            print(expression)
            inputs = combinations(edge_values(lib, value), arity(expression))
            dtype = edge_values(lib, result).dtype
            actual = lib.map(f"case_{number}", dtype, *inputs)
            assert_identical(actual, reference(*inputs).astype(dtype))


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize("value", ["Real", "Int"])
def test_folds_fill_every_lane(lib, value, fold):
    rng = np.random.default_rng(0)
    if value == "Int":
        x = rng.choice(edge_values(lib, value), (100, lib.lanes))
    else:
        x = rng.integers(-999, 999, (100, lib.lanes)).astype(lib.real)
        np.fill_diagonal(x, np.nan)
    expected = np.repeat(FOLDS[fold](x, axis=1), lib.lanes)
    assert_identical(lib.map(f"{fold}_{value}", x.dtype, x.ravel()), expected)


def test_any(lib):
    x = np.eye(lib.lanes + 1, lib.lanes, dtype=bool)
    assert_identical(lib.map("run_any", bool, x.ravel()), np.repeat(x.any(axis=1), lib.lanes))


def test_iota(lib):
    out = np.zeros(lib.lanes, np.int64)
    for first, step in zip(*combinations(edge_values(lib, "Int"))):
        lib.call("run_iota", out, first, step)
        assert_identical(out, first + step * np.arange(lib.lanes))


def test_first_lanes(lib):
    out = np.zeros(lib.lanes, bool)
    for count in range(lib.lanes + 1):
        lib.call("run_first_lanes", out, count)
        assert_identical(out, np.arange(lib.lanes) < count)


@pytest.mark.parametrize("bits", REALS)
@pytest.mark.parametrize("other", COMPILE_ONLY)
def test_compiles_for_other_processors(other, bits, tmp_path):
    compile_library(SOURCE, other, bits, tmp_path / "values.so")
