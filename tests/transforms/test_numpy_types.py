"""A traced function has NumPy's values, in the dtypes of the language."""

import warnings

import numpy as np
import pytest
from ml_dtypes import bfloat16
from random_functions import outcome, random_case

import opgen
from opgen import ops

pytestmark = pytest.mark.filterwarnings("error::opgen.TraceWarning")

H = np.array([0, 5, 2**63 - 1, 2**63 + 7, 2**64 - 1], np.uint64)
N = np.array([4097, -5, 3, 2**24 + 1, 3 * 10**9 + 1])
U = np.uint8([200, 100, 0, 255, 7])
X = np.float32([1, 0.1, 3, 2**24, -2])


def assert_numpys(f, *args, backend="numpy", transform=opgen.fuse):
    with np.errstate(all="ignore"):
        expected = f(*args)
    results = transform(f, backend=backend)(*args)
    for at, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        wanted = np.asarray(wanted).astype(result.dtype if result.dtype.kind == "f" else object)
        assert result.tolist() == wanted.tolist(), f"result {at}"
    return results


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_halves_are_rounded_before_they_decide(backend, dtype):
    def f(x, p):
        shifted = x * 3 - p
        return [
            *(x == 0.1, x <= p, p != x, x > np.sqrt(p * p), shifted > 0, shifted == shifted.max()),
            *((x * 3 + 1)[None].T >= 1.3, np.floor(x * 10), x // 0.1, (x * 10).astype(np.int8)),
        ]

    x = np.linspace(0, 1, 301).astype(dtype)
    assert_numpys(f, x, 0.1, backend=backend)


def test_a_guarded_branch_sees_the_values_that_its_condition_saw():
    def f(x):
        rest = x * 3 - 0.3
        return [
            np.where(x >= 0.1, np.sqrt(x - 0.1), 0) == 0,
            np.where(rest >= 0, np.sqrt(rest), 0) == 0,
        ]

    assert_numpys(f, np.float16([0.1, 0.10004, 0.05]))


def test_float32_is_rounded_in_a_float64_kernel():
    assert_numpys(lambda x, w: [x == 0.1, x * 3 == 0.3, w + 1], X, np.ones(5))


def test_a_gradient_follows_the_branch_that_numpy_takes():
    def slope(x):
        return opgen.grad(lambda v: np.where(v == 0.3, v, 2 * v))(x * 3)

    x = np.float16([0.1, 0.10004, 0.2])
    assert opgen.fuse(slope, backend="numpy")(x).tolist() == np.where(x * 3 == 0.3, 1, 2).tolist()


def integer_steps(x, n, u, h):
    m = u > 50
    return [
        *((n**2 % 10) * x, n**3 % 7, np.square(n) // 3 % 5, 3 ** (u % 50).astype(int) % 1000),
        *(n != x, n == 2.0**24, np.floor(n / 2) % 2, n / 1 - (n - 1) / 1, np.reciprocal(n - 2)),
        *(u + u, -u, ~u, u - 100 > 0, u * u / 2, n.astype(np.int32) * n.astype(np.int32)),
        *(m + m, ~(m + m), m * m, np.fabs(u), u > -1, u == 300),
        *(h > 5, h > n, h == 2**63 + 7, h < 2**64, h % 10, h // 3, np.sign(h), h * x),
        *(
            h.max() > 5,
            np.minimum(h, 9),
            (h * 0x9E3779B97F4A7C15) % 1000,
            h == np.uint64(2**63 + 7),
        ),
    ]


def test_integer_steps_have_numpys_values(backend):
    assert_numpys(integer_steps, X, N, U, H, backend=backend)


def test_types_pass_through_vmap():
    def f(x, u):
        total = opgen.vmap(lambda v: v + v)(u + u)
        return [
            total > 100,
            opgen.vmap(lambda v: v.sum())(u[:, None]),
            opgen.vmap(lambda v: v**2)(u) % 7,
        ]

    results = opgen.fuse(f, backend="numpy")(X, U)
    assert [each.tolist() for each in results] == [
        (U * 4 > 100).tolist(),
        U.tolist(),
        (U**2 % 7).tolist(),
    ]


def test_results_keep_the_dtypes_of_the_language():
    def f(n, u):
        return [u + u, (u > 0) + (u > 0), n**2 % 10, u.sum(), (u + u).astype(np.uint8), n.size**2]

    names = [each.dtype.name for each in assert_numpys(f, N, U)]
    assert names == ["int64", "int64", "float64", "int64", "uint8", "float64"]
    assert opgen.fuse(lambda x, n: ops.mse_loss(x, n**2), backend="numpy")(X, N).dtype == "float32"


def test_arithmetic_on_sizes_gives_ints():
    def f(x, n):
        size = x.shape[0]
        return [
            (n + size**2 // 2) % 10,
            x * len(f"{size**2}"),
            x / size**40 > 0,
            x * size**-1 > 1,
            x * (size * 2**61 > 0),
        ]

    assert_numpys(f, X, N)


def test_a_float_becomes_any_uint64():
    assert_numpys(lambda x: [x.astype(np.uint64)], np.array([3.5, 2.0**63, 1.5 * 2**63]))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n, h: h + 1,
        lambda x, n, h: (h + n) > 0,
        lambda x, n, h: (x, n**2),
        lambda x, n, h: x * (x.size**30 % 7),
    ],
)
def test_one_warning_where_the_dtype_cannot_hold_the_value(f):
    fused = opgen.fuse(f, backend="numpy")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fused(X, N, H), fused(X, N, H), fused(X[None], N, H)
    assert [(w.category, w.filename, w.lineno) for w in caught] == [
        (opgen.TraceWarning, __file__, f.__code__.co_firstlineno)
    ]


def test_ordinary_code_gains_no_casts_and_stays_in_float32():
    def f(x, n, p):
        mean = (x * (n > 0)).sum() / ((n > 0.5).sum() + 1e-6)
        return np.where(x * 2 - mean > p, x + n, x / np.sqrt(n))

    source = opgen.show(opgen.fuse(f), X, N, 0.1)
    body = source[source.index("void fused(") : source.index("using Real = ")]
    assert "using Real = float;" in source
    assert "cast(" not in body and "uint64" not in body


def assert_random_functions_agree(seeds, backend):
    cases = [random_case(seed) for seed in seeds]
    agreed = sum(outcome(case, backend) for case in cases)
    assert agreed >= 0.8 * sum(len(case.results) for case in cases)


def test_random_functions():
    assert_random_functions_agree(range(150), "numpy")


def test_random_functions_on_each_back_end(backend):
    assert_random_functions_agree([150], backend)


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.parametrize("first", range(1000, 1900, 150))
def test_more_random_functions(first):
    assert_random_functions_agree(range(first, first + 150), "numpy")


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.parametrize("first", range(2000, 2009, 3))
def test_more_random_functions_on_each_back_end(backend, first):
    assert_random_functions_agree(range(first, first + 3), backend)
