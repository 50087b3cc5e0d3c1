"""Shifts, the bits of floats, float8 arrays and constant tables, against Python and ml_dtypes."""

import functools
import json
import math

import ml_dtypes
import numpy as np
import pytest
from language_support import opdef

import opgen
from opgen.codegen.formula import gradient_formula
from opgen.ir import serial
from opgen.language import folder

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
EXHAUSTIVE = pytest.mark.exhaustive
KERNELS = [
    *(("numpy", np.float32), ("numpy", np.float64), ("cpu", np.float32), ("cuda-sim", np.float32)),
    pytest.param("cpu", np.float64, marks=EXHAUSTIVE),
    pytest.param("cuda-sim", np.float64, marks=EXHAUSTIVE),
]
LOWEST, HIGHEST = -(2**63), 2**63 - 1
INTS = [0, 1, -1, 5, -77, 2**31, 2**32 + 3, -(2**32), 0x123456789ABCDEF, LOWEST, HIGHEST]
COUNTS = [*range(-2, 67), 96, 2**32, 2**32 + 1, -(2**32), LOWEST, LOWEST + 63, HIGHEST]


@functools.cache
def load(forward, inputs="[x]", outputs="[y]", **keys):
    return opgen.loads(opdef(forward.replace("; ", "\n"), inputs, outputs, **keys))


def assert_same(found, expected):
    """Down to the sign of a zero."""
    with np.errstate(invalid="ignore"):
        found, expected = (np.asarray(each).astype(np.float64) for each in (found, expected))
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def numbers_of(name, codes):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    mask = 2 ** ml_dtypes.finfo(dtype).bits - 1
    with np.errstate(invalid="ignore"):
        return (codes & mask).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)


@functools.cache
def sizes_of(name):
    """The format's numbers from 0 up, by their codes. One that has infinities may round to them."""
    bits = ml_dtypes.finfo(getattr(ml_dtypes, name, name)).bits
    sizes = numbers_of(name, np.arange(2 ** (bits - 1)))
    sizes = sizes[np.isfinite(sizes)]
    return np.append(sizes, 2 * sizes[-1] - sizes[-2]) if bits == 16 else sizes


def nearest_bits(name, x):
    """By a search among all the format's numbers. A tie goes to the even code."""
    sizes, dtype = sizes_of(name), np.dtype(getattr(ml_dtypes, name, name))
    size = np.fmin(np.abs(x.astype(np.float64)), sizes[-1])
    above = np.maximum(np.searchsorted(sizes, size), 1)
    middle = (sizes[above - 1] + sizes[above]) / 2
    code = above - ((size < middle) | ((size == middle) & (above % 2 == 1)))
    code |= np.signbit(x) << ml_dtypes.finfo(dtype).bits - 1
    nan = np.where(np.isnan(x), x, 0).astype(dtype).view(f"u{dtype.itemsize}")
    return np.where(np.isnan(x), 0 if name == "float4_e2m1fn" else nan, code)


def boundaries(real):
    """Every number of every narrow format, each tie, and the floats on both sides of that."""
    powers = np.ldexp(1.0, np.arange(-130, 128))
    grids = [*map(sizes_of, NARROW), powers, np.array([448, 480, 57344, 65536.0])]
    with np.errstate(over="ignore"):
        ties = np.concatenate([(each[1:] + each[:-1]) / 2 for each in grids]).astype(real)
        rest = np.concatenate([*grids, [np.inf, np.nan, np.finfo(real).max, 1e-45]]).astype(real)
    x = np.concatenate([rest, ties, np.nextafter(ties, real(0)), np.nextafter(ties, real(np.inf))])
    return np.concatenate([x, -x])


@pytest.mark.parametrize(("backend", "real"), KERNELS)
def test_rounding_to_every_format(backend, real):
    names = [*NARROW, "float8_e8m0fnu", "float32"]
    lines = [f"b{at} = to_bits(x, {name})" for at, name in enumerate(names)]
    lines += ["own = to_bits(x, x.dtype)", "q4 = x", "q5 = x"]
    lines += ["c4 = cast(x, float8_e4m3fn)", "c5 = cast(x, float8_e5m2)"]
    outputs = "".join(f"b{at}: {{}}, " for at in range(len(names)))
    outputs += "own: {}, q4: {dtype: float8_e4m3fn}, q5: {dtype: float8_e5m2}, c4: {}, c5: {}"
    x = boundaries(real)
    found = load("; ".join(lines), outputs=f"{{{outputs}}}")(x, backend=backend)
    *narrow, power, single, own, q4, q5, c4, c5 = found
    for name, bits in zip(NARROW, narrow):
        np.testing.assert_array_equal(bits, nearest_bits(name, x), err_msg=name)
    for name, stored, rounded in (("float8_e4m3fn", q4, c4), ("float8_e5m2", q5, c5)):
        assert (stored.dtype.name, rounded.dtype) == (name, real)
        assert_same(stored, numbers_of(name, nearest_bits(name, x)))
        assert_same(rounded, stored)
        top = float(ml_dtypes.finfo(stored.dtype).max)
        assert_same(stored, np.clip(x, -top, top).astype(stored.dtype))
    ties = 1.5 * np.ldexp(1.0, np.arange(-127, 127))
    np.testing.assert_array_equal(power, np.where(x >= 0, np.searchsorted(ties, x, "right"), 255))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(single, x.astype(np.float32).view(np.uint32))
    np.testing.assert_array_equal(own, x.view(np.uint32 if real is np.float32 else np.int64))


@pytest.mark.parametrize(("backend", "real"), KERNELS)
def test_every_code_of_every_format(backend, real):
    names = [*NARROW, "float8_e8m0fnu", "float32"]
    lines = [f"y{at} = from_bits(i, {name})" for at, name in enumerate(names)]
    outputs = ", ".join([*(f"y{at}" for at in range(len(names))), "own", "a", "b"])
    op = load(
        "; ".join([*lines, "own = from_bits(i, x.dtype)", "a = p", "b = q"]),
        "{x: {}, i: {dtype: int}, p: {}, q: {}}",
        f"[{outputs}]",
    )
    i = np.arange(2**16 + 3) | np.random.default_rng(0).integers(LOWEST, HIGHEST, 2**16 + 3) << 16
    p, q = i.astype(np.uint8).view(E4M3), i.astype(np.uint8).view(E5M2)[::-1]
    *found, own, a, b = op(real(0), i, p, q, backend=backend)
    for name, numbers in zip(names, found):
        assert numbers.dtype == real
        assert_same(numbers, numbers_of(name, i))
    assert_same(own, i.astype(f"u{own.itemsize}").view(real))
    assert_same(a, p)
    assert_same(b, q)


def test_the_bits_of_float64_widen_a_kernel():
    op = load("y = to_bits(from_bits(i, float64), float64) + (x > 1)", "{x: {}, i: {dtype: int}}")
    i = np.float64([0.1, 1e300, -5e-324]).view(np.int64)
    np.testing.assert_array_equal(op(np.float32(0), i, backend="numpy"), i)


def wrapped(value):
    return (value - LOWEST) % 2**64 + LOWEST


SHIFTS = "l = a << n; r = a >> n; w = (u >> n) / 1; s = u >> n; z = bitwise_xor(a, n)"
SHIFTS += "; k = (a << 4) + (a >> 40) + (a << 33) + (a >> 7); t = bitwise_xor(a > 0, n > 3)"


@pytest.mark.parametrize(("backend", "real"), KERNELS)
def test_shifts_and_xor(backend, real):
    inputs = "{x: {}, a: {dtype: int}, u: {dtype: int}, n: {dtype: int}}"
    op = load(SHIFTS, inputs, "[l, r, w, s, z, k, t]")
    a, n = (grid.ravel() for grid in np.meshgrid(np.array(INTS), np.array(COUNTS)))
    left, right, wide, logical, z, k, t = op(real(0), a, a.view(np.uint64), n, backend=backend)
    pairs = [(p, q if 0 <= q < 64 else 64) for p, q in zip(a.tolist(), n.tolist())]
    assert left.tolist() == [wrapped(p << q) for p, q in pairs]
    assert right.tolist() == [p >> q for p, q in pairs]
    assert logical.tolist() == [wrapped(p % 2**64 >> q) for p, q in pairs]
    assert wide.tolist() == [real(p % 2**64 >> q) for p, q in pairs]
    assert z.tolist() == [p ^ q for p, q in zip(a.tolist(), n.tolist())]
    assert k.tolist() == [wrapped((p << 4) + (p >> 40) + (p << 33) + (p >> 7)) for p, _ in pairs]
    assert t.dtype == bool and t.tolist() == ((a > 0) != (n > 3)).tolist()


TABLES = [
    [0.5],
    [-0.0, math.inf, 1e300, 3, math.nan, -1e-300, 1e-44, -3.4028235e38],
    *([math.sin(at) for at in range(size)] for size in (16, 27, 256)),
    [at * at - 20 for at in range(16)],
    INTS,
    [True, False, True],
]


def entry(table, at):
    is_real = any(isinstance(each, float) for each in table)
    return table[at] if -len(table) <= at < len(table) else math.nan if is_real else 0


def check_tables(call, real):
    i = np.array([*range(256), *range(-260, 260), *INTS, 2**32 - 1, LOWEST + 1, 2**40 + 2])
    for table, found in zip(TABLES, call(i)):
        dtype = {"f": real, "i": np.int64, "b": bool}[np.array(table).dtype.kind]
        with np.errstate(over="ignore"):
            expected = np.array([entry(table, at) for at in i.tolist()], dtype)
        assert found.dtype == dtype
        assert_same(found, expected)
        np.testing.assert_array_equal(found, expected)


def tables_op():
    lines = [f"t = {table}; y{at} = t[i]" for at, table in enumerate(TABLES)]
    text = "; ".join(lines).replace(str(LOWEST), f"{LOWEST + 1} - 1")
    outputs = ", ".join(f"y{at}" for at in range(len(TABLES)))
    return load(text, "{x: {}, i: {dtype: int}}", f"[{outputs}]")


@pytest.mark.parametrize(("backend", "real"), KERNELS)
def test_constant_tables(backend, real):
    check_tables(lambda i: tables_op()(real(0), i, backend=backend), real)


def test_an_attribute_chooses_between_tables():
    squares, halves = [at * at for at in range(100)], [0, *(at / 2 for at in range(1, 100))]
    forward = f"t = {squares} if square else {halves}; y = t[i] + [0, 1][square]"
    op = load(forward, "{i: {dtype: int}}", attrs="{square: {type: bool}}")
    assert_same(op([0, 3, -1, 100], True, backend="numpy"), [1, 10, 9802, math.nan])
    assert_same(op([0, 3, -1, 100], False, backend="numpy"), [0, 1.5, 49.5, math.nan])


def test_transforms_pass_through_the_new_nodes():
    op, x, i = (
        load(MIXED, MIXED_INPUTS),
        np.float64([[0.3, 1.7], [5, 9]]),
        np.array([[0, 1], [2, 3]]),
    )
    np.testing.assert_array_equal(opgen.vmap(op, backend="numpy")(x, i), op(x, i, backend="numpy"))
    _, tangent = opgen.jvp(lambda x: op(x, i), (x,), (np.ones_like(x),), backend="numpy")
    np.testing.assert_allclose(tangent, op.grad(x, i, 1.0, backend="numpy"))


def test_a_huge_uint64_is_beyond_a_table():
    y = load("y = [1.0, 2.0][i]", "{i: {dtype: int}}")(np.uint64([1, 2**64 - 1]), backend="numpy")
    assert_same(y, [2, math.nan])


def test_a_list_of_arrays_and_attributes_is_indexed_too():
    op = load("y = [x, 2 * a, x * x][i]", "{x: {}, i: {dtype: int}}", attrs="{a: {type: float}}")
    x, i = np.full(8, 3.0), np.arange(-4, 4)
    assert_same(op(x, i, 5.0, backend="numpy"), [math.nan, 3, 10, 9, 3, 10, 9, math.nan])
    assert_same(op.grad(x, i, 1.0, 5.0, backend="numpy"), [0, 1, 0, 6, 1, 0, 6, 0])


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_attributes_are_shifted_rounded_and_looked_up(backend):
    text = "y = x + [10.0, 20.0, 30.0][k] + (1 << k)"
    text += " + from_bits(to_bits(a, float4_e2m1fn), float4_e2m1fn)"
    op = load(f"{text} + cast(a, float8_e5m2)", attrs="{k: {type: int}, a: {type: float}}")
    for k, a, expected in [(0, 2.5, 15.5), (2, 9.0, 48), (-1, 1e9, 57380), (3, 0.0, math.nan)] * 2:
        assert_same(op(np.zeros(1, np.float32), k, a, backend=backend), [expected])


@pytest.mark.parametrize(
    ("other", "expected"),
    [(None, "float32"), (E5M2, "float32"), (E4M3, "float32")]
    + [(each, np.dtype(each).name) for each in (np.float16, ml_dtypes.bfloat16, np.float64)],
)
def test_float8_is_never_inferred(other, expected):
    x, w = np.array([448, -3], E4M3), 2.0 if other is None else np.full(2, 2, other)
    op = load("y = x * w; z = x * w", "[x, w]", "{y: {}, z: {dtype: x}}")
    y, z = op(x, w, backend="numpy")
    assert (y.dtype.name, z.dtype) == (expected, E4M3)
    assert_same(y, [896, -6])
    assert_same(z, [448, -6])
    assert load("y = x")(x, backend="numpy").dtype == np.float32


def test_what_is_computed_from_a_float8_is_not_rounded_to_it():
    x = np.array([448, 1.125], E4M3)
    assert load("y = x >= 1000")(x, backend="numpy").tolist() == [False, False]
    assert load("y = x > 1.1")(x, backend="numpy").tolist() == [True, True]
    assert_same(load("y = dropout(x * 3, 0.0)[0]")(x, backend="numpy"), [1344, 3.375])


def test_literals_are_cast_too():
    op = load("y = x * cast(17.0, x.dtype) + cast(inf, float8_e4m3fn)")
    assert_same(op(np.ones(1, E4M3), backend="numpy"), [16 + 448])
    assert_same(op(np.ones(1, np.float16), backend="numpy"), [17 + 448])


def test_the_gradient_of_a_float8_is_one_and_saturates():
    op = load("y = 300 * x", outputs="{y: {dtype: float8_e5m2}}")
    dx = op.grad(np.ones(2, E4M3), np.float32([0.1, 2]), backend="numpy")
    assert dx.dtype == E4M3
    assert_same(dx, [30, 448])


MIXED = "y = x * [0.5, -2.0, inf][bitwise_xor(i >> 1, 1) & 1] * cast(x, float8_e5m2)"
MIXED += " * from_bits(to_bits(x, float8_e8m0fnu) + (1 << i), float8_e8m0fnu)"
MIXED_INPUTS = "{x: {}, i: {dtype: int}}"


def test_a_gradient_is_pasted_back_beside_ops_and_values_of_the_new_names(tmp_path):
    for name in ("to_bits", "from_bits", "bitwise_xor"):
        (tmp_path / f"{name}.yaml").write_text("inputs: [a, b]\noutputs: [y]\nforward: y = a + b\n")
    forward = MIXED.replace("float8_e5m2", '"float8_e5m2"')
    for name in ("to_bits", "from_bits", "bitwise_xor"):
        forward = forward.replace(name, f"np.{name}")
    text = "inputs: {x: {}, i: {dtype: int}, float8_e5m2: {grad: false}}\noutputs: [y]\n"
    text += f"forward: |\n  {forward} * to_bits(float8_e5m2, 1)\n"
    (path := tmp_path / "f.yaml").write_text(text)
    derived = opgen.load(path)
    pasted = gradient_formula(folder.load_file(path)).strip().replace("\n", "\n  ")
    path.write_text(f"{text}backward: |\n  {pasted}\n")
    x, i = np.float64([0.3, 1.7, 5, 9]), np.arange(4)
    plain = load(MIXED, MIXED_INPUTS).grad(x, i, 1.0, backend="numpy")
    for op in (derived, opgen.load(path)):
        np.testing.assert_allclose(op.grad(x, i, 2.0, 1.0, backend="numpy"), 3 * plain)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda-sim", marks=EXHAUSTIVE)])
def test_values_keep_the_new_names_in_kernels(backend):
    names = [
        "to_bits",
        "from_bits",
        "lookup",
        "Table",
        "Float8E4M3",
        "left_shift",
        "bitwise_xor",
        "float8_e5m2",
    ]
    forward = f"y = {' + '.join(names)}"
    forward += " + [0.0, 1.0][bitwise_xor(to_bits(Table, float16) << 1, 1) & 1]"
    op = load(f"{forward} + from_bits(to_bits(lookup, float16), float16)", f"[{', '.join(names)}]")
    assert_same(op(*[np.ones(3, E4M3)] * len(names), backend=backend), [10] * 3)


def test_a_stored_graph_keeps_the_new_nodes():
    for forward in (MIXED, "y = [nan, -0.0][i] + [-3, 4][i] + [True][i]"):
        data = serial.dumps(folder.load_text(opdef(forward, MIXED_INPUTS)).forward)
        assert serial.dumps(serial.loads(data)) == data
    for entries in ([], [1, 2.0], ["1); f("], [True], [2**63], [0.0] * 5000):
        rows = json.loads(data)
        next(row for row in rows["nodes"] if row[0] == "lookup")[1] = entries
        with pytest.raises(ValueError, match="lookup"):
            serial.from_data(rows)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        ("y = x << 1", "`<<` and `>>` take bools or ints"),
        ("y = bitwise_xor(x, 1)", "`bitwise_xor` takes bools or ints"),
        ("y = i ^ 1", "is not a power"),
        ("y = from_bits(x, float16)", "takes ints"),
        ("y = to_bits(x, int8)", "takes a float format"),
        ("y = from_bits(i, i.dtype)", "takes a float format"),
        ("y = to_bits(x, 8)", "takes a dtype"),
        ("y = cast(x, float4_e2m1fn)", "to_bits"),
        ("y = [1, 2][x]", "indexed by ints"),
        ("y = [1, 2][i > 0]", "indexed by ints"),
        ("y = [1, 2][2]", "no position among 2"),
        ("y = [][i]", "empty list"),
        ("y = [1, None][i]", "None is not a number"),
        pytest.param(f"y = {[0] * 4097}[i]", "at most 4096", id="long"),
        pytest.param(f"y = [{'x, ' * 65}][i]", "only constants", id="arrays"),
    ],
)
def test_errors(forward, message):
    with pytest.raises(opgen.OpdefError, match=message):
        load(forward, MIXED_INPUTS)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e8m0fnu", "float8_e4m3fnuz"])
def test_other_formats_are_no_types_of_arrays(name):
    with pytest.raises(opgen.OpdefError, match="dtype"):
        load("y = x", outputs=f"{{y: {{dtype: {name}}}}}")
    with pytest.raises(TypeError, match=name):
        load("y = x")(np.ones(2, getattr(ml_dtypes, name)), backend="numpy")
