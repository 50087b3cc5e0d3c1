"""Large programs: their kernels hold only excerpts, whose text grows as the program does."""

import itertools
import math

import numpy as np
import pytest

import opgen
from opgen import ops
from opgen.ir import capacity
from opgen.runtime import backends, executable
from opgen.runtime.op import op_of

X = np.random.default_rng(0).uniform(-1, 1, (24, 37))
TERMS = ("sin(x * {})", "exp(-x * x * {})", "erf(x * {})", "abs(x) ** {}", "log(x * x + {})")


def op_with(lines, inputs="x", more=""):
    body = "".join(f"  {line}\n" for line in lines)
    return opgen.loads(f"name: big\ninputs: [{inputs}]\noutputs: [y]\n{more}forward: |\n{body}")


def terms(count, forms=TERMS[:1]):
    return [form.format(1 + n / 64) for n, form in zip(range(1, count + 1), itertools.cycle(forms))]


def series(count, forms=TERMS[:1]):
    return op_with(["y = x", *(f"y += {term}" for term in terms(count, forms))])


def sinkhorn(rounds):
    def normalised(a):
        for axis in (1, 0) * rounds:
            top = a.max(axis, keepdims=True)
            a = a - (top + np.log(np.exp(a - top).sum(axis, keepdims=True)))
        return np.exp(a) * a

    return normalised


class Planned(Exception):
    pass


@pytest.fixture
def planned(monkeypatch):
    """Gives a call's plan and its kernels' sources by their keys, and compiles nothing."""

    def stop(request, device, strides, *_):
        inputs = dict(zip(request.arrays, strides))
        plan = request.call.plan("cpu", inputs, strides[len(inputs) :])
        code, variants = request.code, [launch.variant for launch in plan.launches]
        raise Planned(plan, [(tuple(code.key(v, "cpu")), code.source(v, "cpu")) for v in variants])

    def plan(function, *arguments):
        with pytest.raises(Planned) as caught:
            function(*arguments)
        return caught.value.args

    monkeypatch.setenv("OPGEN_BACKEND", "cpu")
    monkeypatch.setattr(executable, "_compile", stop)
    return plan


def own_text(source):
    return source.partition("// The program is large")[2]


def test_every_built_in_op_runs_its_generated_function():
    built_in = {op_of(getattr(ops, name))[0] for name in ops.__all__}
    functions = [op.forward for op in built_in]
    functions += [op.backward for op in built_in if op.operation.differentiable]
    assert [each.name for each in functions if each.program.stage.is_large] == []


def test_a_long_series_and_its_gradient(backend):
    def exact(x):
        names = {"x": x, "erf": np.vectorize(math.erf), **vars(np)}
        return x + sum(eval(term, names) for term in terms(300, TERMS))

    op = series(300, TERMS)
    np.testing.assert_allclose(op(X, backend=backend), exact(X), 1e-12)
    slope = (exact(X + 1e-7) - exact(X - 1e-7)) / 2e-7
    np.testing.assert_allclose(opgen.grad(op, backend=backend)(X), slope, 1e-5, 1e-4)


def test_a_long_series_has_the_bits_of_its_terms():
    x, sine = X.astype(np.float32), op_with(["y = sin(x)"])
    expected = sum((sine(x * np.float32(1 + n / 64), backend="cpu") for n in range(1, 201)), x)
    np.testing.assert_array_equal(series(200)(x, backend="cpu"), expected, strict=True)


def test_a_long_series_has_one_copy_of_its_function_and_steps_of_one_length(planned):
    steps = {}
    for count in (300, 1000):
        _, [(_, source)] = planned(series(count), X)
        assert own_text(source).count("opgen::sin(") == 1
        steps[count] = own_text(source).partition("};")[0].split("noinline")
    assert max(map(len, steps[1000])) < 1.2 * max(map(len, steps[300]))


def test_excerpts_follow_branches_dtypes_views_and_rows(backend):
    lines = [
        "s = mean(x * x, -1)",
        *(f"s += {term.replace('x', 's')}" for term in terms(34)),
        "groups = unflatten(cast(x, float16) * s, -1, (-1, 4))",
        "y = flatten(groups * groups if squared else -groups, -2) + 1",
    ]
    op = op_with(lines, more="attrs: {squared: {type: bool}}\n")
    x = X[:, :36]
    s = np.mean(x * x, -1, keepdims=True)
    for n in range(1, 35):
        s += np.sin(s * (1 + n / 64))
    scaled = x.astype(np.float16) * s
    np.testing.assert_allclose(op(x, True, backend=backend), scaled * scaled + 1, 1e-9)
    np.testing.assert_allclose(op(x, False, backend=backend), 1 - scaled, 1e-9, 1e-9)


@pytest.mark.parametrize("transform", [opgen.fuse, opgen.grad])
def test_the_rounds_of_a_loop_share_kernels_of_one_size(planned, transform):
    (_, few), (_, many) = (planned(transform(sinkhorn(rounds)), X) for rounds in (6, 18))
    assert len(many) >= 3 * len(few) and len(set(many)) == len(dict(many)) <= len(dict(few)) + 1
    longest = [max(len(own_text(source)) for _, source in each) for each in (few, many)]
    assert 0 < longest[1] < 1.1 * longest[0]


def test_checkpoints_take_two_arrays_in_turn_and_keep_the_layout(planned):
    plan, _ = planned(opgen.fuse(sinkhorn(20)), X.T)
    whole = [each for each in (*plan.temporaries, *plan.outputs) if each.shape == X.T.shape]
    assert [each.strides for each in whole] == [(1, 37)] * 3


def test_no_checkpoint_is_larger_than_the_arrays_of_the_call(planned):
    def pairwise(x, y):
        return sinkhorn(6)((x[:, None] - y) ** 2).sum(1)

    plan, _ = planned(opgen.fuse(pairwise), X[0], X[1])
    assert max(math.prod(each.shape) for each in plan.temporaries) < 37 * 37


def test_the_values_of_many_rounds(backend):
    def halved(a):
        history = []
        for _ in range(25):
            a = a - a.max(1, keepdims=True) / 2
            history.append(a)
        return history[7::8]

    np.testing.assert_allclose(opgen.fuse(halved, backend=backend)(X), halved(X), 1e-9, 1e-12)


@pytest.mark.exhaustive
def test_sinkhorn_and_its_gradient(backend):
    plain, direction = sinkhorn(6), np.cos(40 * X)
    np.testing.assert_allclose(opgen.fuse(plain, backend=backend)(X), plain(X), 1e-11)
    slope = (plain(X + 1e-6 * direction) - plain(X - 1e-6 * direction)).sum() / 2e-6
    found = opgen.grad(plain, backend=backend)(X)
    np.testing.assert_allclose(np.sum(found * direction), slope, 1e-6)


@pytest.mark.exhaustive
def test_many_sums_and_many_inputs():
    names = [f"x{n}" for n in range(70)]
    op = op_with(["y = x0", *(f"y += {x} * sum({x}, -1)" for x in names)], ", ".join(names))
    arrays = [np.cos(X * n) for n in range(70)]
    expected = sum((x * x.sum(-1, keepdims=True) for x in arrays), arrays[0])
    np.testing.assert_allclose(op(*arrays, backend="cpu"), expected, 1e-10, 1e-10)


@pytest.mark.parametrize(
    ("limit", "line", "what"),
    [
        ("OPERATIONS", "y += x", "41 operations"),
        ("REDUCTIONS", "y += sum(y, -1)", "41 reductions and scans"),
        ("OPERANDS", "y += x[:, {0}:{0} + 1]", "43 arrays or slices in one kernel"),
    ],
)
def test_what_is_too_large_to_compile_is_refused(monkeypatch, limit, line, what):
    monkeypatch.setattr(capacity, limit, 40)
    op, x = op_with(["y = x", *map(line.format, range(41))]), np.ones((2, 50))
    for function in (op, opgen.fuse(op)):
        with pytest.raises(ValueError, match=f"too large to compile: it has {what}, and the limit"):
            function(x)
    assert op(x, backend="numpy").shape == x.shape


@pytest.mark.exhaustive
def test_a_filter_of_1024_taps_is_within_the_limits(planned):
    op = op_with(["y = x[0:8]", *(f"y += x[{n}:{n + 8}]" for n in range(1, 1024))])
    plan, _ = planned(op, np.ones(1031))
    assert len(plan.launches) == 1


def test_what_is_too_large_to_differentiate_is_refused(monkeypatch):
    monkeypatch.setattr(capacity, "DIFFERENTIATED", 200)
    with pytest.raises(ValueError, match="300 operations is too large to differentiate"):
        opgen.grad(series(100))(X)
    function = np.tanh
    for _ in range(40):
        function = opgen.grad(function)
    with pytest.raises(ValueError, match="too large to differentiate: the limit is 200"):
        function(X)


def test_numpy_differentiates_a_function_of_any_size(monkeypatch):
    monkeypatch.setattr(capacity, "DIFFERENTIATED", 1)

    def f(x):
        return np.sin(x) * x

    slope, ones = np.cos(X) * X + np.sin(X), np.ones_like(X)
    found = [
        opgen.grad(f, backend="numpy")(X),
        opgen.grad(f)(X, backend="numpy"),
        opgen.fuse(opgen.grad(f), backend="numpy")(X),
        opgen.fuse(opgen.grad(f, backend="numpy"))(X),
        opgen.jvp(f, (X,), (ones,), backend="numpy")[1],
        *opgen.vjp(f, X, backend="numpy")[1](ones),
    ]
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    for each in (*found, opgen.grad(f)(X)):
        np.testing.assert_allclose(each, slope)


def test_a_refused_function_is_traced_once(monkeypatch):
    monkeypatch.setattr(capacity, "DIFFERENTIATED", 1)
    calls = []
    with pytest.raises(ValueError, match="too large to differentiate"):
        opgen.grad(lambda x: calls.append(1) or np.sin(x) * x, backend="cpu")(X)
    assert len(calls) == 1


def test_without_a_compiler_no_size_is_refused(monkeypatch):
    monkeypatch.setattr(capacity, "DIFFERENTIATED", 1)
    monkeypatch.setattr(capacity, "OPERATIONS", 1)
    monkeypatch.setattr(backends, "_failed", {})
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("OPGEN_BACKEND", raising=False)
    with pytest.warns(UserWarning, match="slow `numpy` back end"):
        found = opgen.grad(lambda x: np.sin(x) * x)(X)
    np.testing.assert_allclose(found, np.cos(X) * X + np.sin(X))


def test_the_order_of_a_derivative_is_limited():
    function = np.sin
    for _ in range(64):
        function = opgen.grad(function, backend="numpy")
    np.testing.assert_allclose(function(X), np.sin(X))
    with pytest.raises(ValueError, match="the order of a derivative is limited to 64"):
        opgen.jvp(function, (X,), (X,))


@pytest.mark.peers
def test_the_order_is_limited_under_pytorch_and_jax(monkeypatch):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    monkeypatch.setattr(capacity, "ORDER", 2)
    op, x = op_with(["y = sin(x)"]), torch.ones((), requires_grad=True)
    y = op(x)
    for _ in range(2):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    assert y.item() == pytest.approx(-math.sin(1))
    with pytest.raises(ValueError, match="limited to 2"):
        y.backward()
    assert jax.grad(jax.grad(op))(1.0) == pytest.approx(-math.sin(1))
    with pytest.raises(ValueError, match="limited to 2"):
        jax.grad(jax.grad(jax.grad(op)))(1.0)
