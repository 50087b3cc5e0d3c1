"""Loads, stores and casts of storage.h, against NumPy and ml_dtypes."""

import ctypes
import mmap

import ml_dtypes
import numpy as np
import pytest
from vector_harness import (
    COMPILE_ONLY,
    REALS,
    RUNNABLE,
    assert_identical,
    compile_library,
    library,
    loop,
    random_bits,
    special_values,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = {"Half": np.float16, "BFloat16": ml_dtypes.bfloat16, "float": np.float32, "double": float}
INTEGERS = {f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
DTYPES = {name: np.dtype(dtype) for name, dtype in (FLOATS | INTEGERS | {"bool": bool}).items()}

# Partial and strided access depends only on an element's size.
MOVED = {"u8": "Int", "i16": "Int", "float": "Real", "i64": "Int"}
MOVES = """
EXPORT load_first_T(T* out, const T* p, i64 count) { store(out, load<V>(p, count)); }
EXPORT store_first_T(T* p, const T* in, i64 count) { store(p, load<V>(in), count); }
EXPORT gather_T(T* out, const T* p, i64 step, i64 count) { store(out, gather<V>(p, step, count)); }
EXPORT scatter_T(T* p, const T* in, i64 step, i64 count) { scatter(p, step, load<V>(in), count); }
EXPORT splat_T(T* out, const T* p) { store(out, splat<V>(p)); }
EXPORT stream_T(T* p, const T* in) { stream(p, load<V>(in)); stream_fence(); }
"""


def functions():
    real, integer = ("Real", "Scalar"), ("Int", "i64")
    for name, dtype in DTYPES.items():
        yield loop(f"real_from_{name}", "a", "Scalar", ("Real", name))
        yield loop(f"bool_from_{name}", "a", "bool", ("Bool", name))
        if name not in FLOATS:
            yield loop(f"int_from_{name}", "a", "i64", ("Int", name))
        if name in FLOATS:
            yield loop(f"store_{name}", "a", name, real)
            yield loop(f"cast_{name}", f"cast(a, DType::{dtype.name})", "Scalar", real)
        if name in INTEGERS:
            yield loop(f"store_{name}", "a", name, integer)
            yield loop(f"cast_{name}", f"cast(a, DType::{dtype.name})", "i64", integer)
            yield loop(f"saturate_{name}", f"to_int(a, DType::{dtype.name})", "i64", real)
    for name, value in MOVED.items():
        yield MOVES.replace("T*", f"{name}*").replace("_T", f"_{name}").replace("<V>", f"<{value}>")


SOURCE = "".join(functions())


@pytest.fixture(params=RUNNABLE)
def target(request):
    return request.param


@pytest.fixture(params=REALS)
def lib(request, target):
    return library(SOURCE, target, request.param)


@pytest.fixture(scope="module")
def page():
    """Bytes between two pages that cannot be read or written."""
    size = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * size), np.uint8, count=size, offset=size)
    for guard in (-size, size):
        address = ctypes.c_void_p(memory.ctypes.data + guard)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), 0) == 0
    return memory


def elements(name):
    """Every value of a small type; edges and random bits for a large one."""
    dtype = DTYPES[name]
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    anything = random_bits(np.random.default_rng(0), dtype, 4000)
    if name in FLOATS:
        return np.concatenate([special_values(dtype.type), anything])
    # Just above a tie of float32, where rounding through float64 would go the wrong way.
    edges = [sign * 2**k + d for k in range(63) for d in (-1, 0, 1) for sign in (1, -1)]
    edges += [2**60 + 2**36 + 1, -(2**63)]
    return np.concatenate([np.array(edges).astype(dtype), anything, anything >> 20])


@pytest.mark.parametrize("name", DTYPES)
def test_loads(lib, name):
    stored = elements(name)
    values = stored.view(np.uint8) != 0 if name == "bool" else stored
    assert_identical(lib.map(f"real_from_{name}", lib.real, stored), values.astype(lib.real))
    assert_identical(lib.map(f"bool_from_{name}", np.uint8, stored), (values != 0).astype(np.uint8))
    if name not in FLOATS:
        assert_identical(lib.map(f"int_from_{name}", np.int64, stored), values.astype(np.int64))


@pytest.mark.parametrize("name", FLOATS)
def test_floats_round_to_nearest_even(lib, name):
    grid = np.unique(elements(name).astype(np.float64))
    ties = np.append((grid[1:] + grid[:-1]) / 2, 65520).astype(lib.real)
    nearby = [np.nextafter(ties, lib.real(toward)) for toward in (-np.inf, np.inf)]
    every_nan_bit = np.array([-1, 2**63 - 1, 0x7F8000017F800001, 0x7FF0000000000001]).view(lib.real)
    others = elements("float" if lib.real is np.float32 else "double")
    x = np.concatenate([grid.astype(lib.real), ties, *nearby, every_nan_bit, others])
    expected = x.astype(DTYPES[name])
    assert_identical(lib.map(f"store_{name}", expected.dtype, x), expected)
    assert_identical(lib.map(f"cast_{name}", lib.real, x), expected.astype(lib.real))


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap(lib, name):
    x = elements("i64")
    expected = x.astype(DTYPES[name])
    assert_identical(lib.map(f"store_{name}", expected.dtype, x), expected)
    assert_identical(lib.map(f"cast_{name}", np.int64, x), expected.astype(np.int64))


@pytest.mark.parametrize("name", INTEGERS)
def test_floats_saturate(lib, name):
    edges = elements("i64")[:500].astype(lib.real)
    x = np.concatenate([special_values(lib.real), edges, edges + 0.5, np.nextafter(edges, 0)])
    low, high = np.iinfo(DTYPES[name]).min, min(np.iinfo(DTYPES[name]).max, 2**63 - 1)
    expected = [0 if np.isnan(v) else int(min(max(v, low), high)) for v in x.tolist()]
    assert lib.map(f"saturate_{name}", np.int64, x).tolist() == expected


def placements(page, dtype, stride, count):
    """Strided views that touch the start of the page, and its end."""
    memory = page.view(dtype)
    memory[:] = np.arange(len(memory)) % 100 + 1
    span = abs(stride) * (count - 1)
    for start in (0, len(memory) - 1 - span):
        first = start + span if stride < 0 else start
        yield memory, first, first + stride * np.arange(count)


@pytest.mark.parametrize("name", MOVED)
@pytest.mark.parametrize("stride", [None, 0, 1, 2, 3, -1, -2])
def test_partial_reads(lib, page, name, stride):
    function, extra = ("load_first", []) if stride is None else ("gather", [stride])
    for count in range(1, lib.lanes + 1):
        for memory, first, indices in placements(page, DTYPES[name], *extra or [1], count):
            out = np.ones(lib.lanes, memory.dtype)
            lib.call(f"{function}_{name}", out, memory[first:], *extra, count)
            assert_identical(out, np.pad(memory[indices], (0, lib.lanes - count)))


@pytest.mark.parametrize("name", MOVED)
@pytest.mark.parametrize("stride", [None, 1, 2, -3])
def test_partial_writes(lib, page, name, stride):
    function, extra = ("store_first", []) if stride is None else ("scatter", [stride])
    values = np.arange(101, 101 + lib.lanes).astype(DTYPES[name])
    for count in range(1, lib.lanes + 1):
        for memory, first, indices in placements(page, DTYPES[name], *extra or [1], count):
            expected = memory.copy()
            expected[indices] = values[:count]
            lib.call(f"{function}_{name}", memory[first:], values, *extra, count)
            assert_identical(memory, expected)


@pytest.mark.parametrize("name", MOVED)
def test_splat(lib, page, name):
    last = page.view(DTYPES[name])[-1:]
    out = np.ones(lib.lanes, last.dtype)
    for value in (7, -0.0):
        last[0] = value
        lib.call(f"splat_{name}", out, last)
        assert_identical(out, np.repeat(last, lib.lanes))


@pytest.mark.parametrize("name", MOVED)
def test_stream_at_every_alignment(lib, page, name):
    memory = page.view(DTYPES[name])
    values = np.arange(1, 1 + lib.lanes).astype(memory.dtype)
    for offset in range(17):
        memory[:] = 0
        lib.call(f"stream_{name}", memory[offset:], values)
        assert_identical(memory, np.pad(values, (offset, len(memory) - offset - lib.lanes)))


@pytest.mark.parametrize("bits", REALS)
@pytest.mark.parametrize("other", COMPILE_ONLY)
def test_compiles_for_other_processors(other, bits, tmp_path):
    compile_library(SOURCE, other, bits, tmp_path / "storage.so")
