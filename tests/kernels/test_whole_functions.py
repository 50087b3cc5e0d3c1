"""An op is one function in each target, and kernels run it from cut to cut."""

import re
from pathlib import Path

import numpy as np
import pytest

import opgen
from opgen import ops
from opgen.codegen import cpp, python_module
from opgen.ir.node import Kind
from opgen.plan.program import SUFFIXES
from opgen.runtime.op import op_of

X = np.random.default_rng(0).uniform(0.5, 2, (5, 38)).astype(np.float32)
CENTRED = """
inputs: [x]
outputs: [y]
forward: |
  shifted = 3.25 * x - 1.5 * mean(x, -1)
  y = 5.75 * shifted / sum(shifted**2 + 7.125, -1)
"""


def load(forward, inputs="x", attrs="{}"):
    lines = "".join(f"\n  {line.strip()}" for line in forward.split(";"))
    return opgen.loads(f"inputs: [{inputs}]\noutputs: [y]\nattrs: {attrs}\nforward: |{lines}")


def forward_text(op, target):
    program = python_module.programs(op_of(op)[0].operation)["forward"]
    (function,) = cpp.functions(program, target)
    return "\n".join(line.code for line in function.lines)


def driver(source):
    return source[source.rindex("struct Params") :]


@pytest.mark.parametrize("target", SUFFIXES)
def test_layer_norm_reads_whole_and_in_order(target):
    folder = Path(ops.layer_norm.__code__.co_filename).parent
    text = (folder / target / f"layer_norm{SUFFIXES[target]}").read_text("utf-8")
    assert re.findall(r"void (\w+)\(", text) == ["layer_norm_forward", "layer_norm_backward"]
    forward = text[: text.index("layer_norm_backward")]
    assert re.findall(r"(\w+) = (\w+)<\d+>\(pass, (.*)\);(?:  // (.*))?", forward) == [
        ("sum_x", "sum", "x", "along axis"),
        ("mean_x", "per_row", "sum_x / n", ""),
        ("shifted", "keep", "x - mean_x", ""),
        ("sum_shifted", "sum", "shifted", "along axis"),
        ("rest", "per_row", "sum_shifted / n", ""),
        ("centred", "keep", "shifted - rest", ""),
        ("sum_square_centred", "sum", "square(centred)", "along axis"),
        ("rstd", "per_row", "rsqrt(variance)", ""),
    ]


def test_a_pass_makes_one_call():
    source = driver(opgen.show(ops.layer_norm, X, target="cpu"))
    passes = source.split("sweep<")[1:]
    assert [each.count("layer_norm_forward(") for each in passes] == [0, 1, 1, 1]


@pytest.mark.parametrize("target", SUFFIXES)
def test_a_program_without_cuts_is_a_plain_function(target):
    source = opgen.show(ops.elu, target=target)
    assert "void elu_forward(Real x, Real alpha, Real& y) {" in source
    assert "cuts(" not in driver(source)


@pytest.mark.parametrize("target", SUFFIXES)
def test_editing_any_part_of_the_function_changes_what_runs(target, build_package):
    package = build_package({"f": CENTRED})
    path = Path(package.__file__).parent / target / f"f{SUFFIXES[target]}"
    text = path.read_text()
    for old, new in {"3.25": "2", "1.5": "3", "5.75": "4", "7.125": "5"}.items():
        assert f"Real({old})" in text
        text = text.replace(f"Real({old})", f"Real({new})")
    path.write_text(text)
    shifted = 2 * X - 3 * X.mean(-1, keepdims=True)
    expected = 4 * shifted / (shifted**2 + 5).sum(-1, keepdims=True)
    found = package.f(X, backend={"cuda": "cuda-sim"}.get(target, target))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        "a, b = split(exp(x), 2, -1); y = a * b",
        "h = exp(x); a, b = split(h / sum(h, -1), 2, -1); y = concat([b, a * b, a], -1)",
        "h = sin(x); y = h * sum(concat([h, h * h], -1), -1)",
        "h = exp(x); y = h * sum(expand_dims(h, 0), 0, keepdims=False)",
    ],
)
def test_a_value_may_be_needed_at_several_indices(forward, backend):
    op = load(forward)
    y = op(X, backend="numpy")
    np.testing.assert_allclose(op(X, backend=backend), y, rtol=1e-5)
    expected = op.grad(X, y, backend="numpy")
    np.testing.assert_allclose(op.grad(X, y, backend=backend), expected, rtol=1e-3, atol=1e-6)


def test_each_part_of_the_longest_concat_is_taken_out(backend):
    op = opgen.fuse(lambda x: np.concatenate([x + at for at in range(64)]))
    assert op(np.zeros(1, np.float32), backend=backend).tolist() == list(range(64))


def test_values_may_be_named_like_the_hooks(backend):
    names = "keep, per_row, output, cuts, given, wanted, Pass, divide_by_total, amax, rearrange"
    forward = f"e = {names.replace(',', ' +')}; y = e / sum(e, -1) / sqrt(max(e, -1))"
    op, arrays = load(forward, names), [X + at for at in range(10)]
    expected = op(*arrays, backend="numpy")
    np.testing.assert_allclose(op(*arrays, backend=backend), expected, rtol=1e-5)

    @opgen.fuse
    def fused(pass_, sum, concat, where, divide):
        return np.concatenate([np.where(where > 1, pass_, concat), divide / sum.sum()])

    expected = fused(*arrays[:5], backend="numpy")
    np.testing.assert_allclose(fused(*arrays[:5], backend=backend), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("forward", "function"),
    [
        ("y = x / (1 - p)", "divide"),
        ("y = x / 3", None),
        ("y = p / x", None),
        ("y = x - sum(x, -1) / p", None),
        ("y = x / sum(x, -1)", "divide_by_total"),
        ("y = x / sqrt(mean(x * x, -1) + p)", "divide_by_total"),
        ("y = x * (1 / sum(x, -1))", None),
        ("y = x / max(x, -1)", None),
        ("y = x / sum(x > 1, -1)", None),
        ("y = x / (x + sum(x, -1))", None),
        ("y = x / (sum(x, -1) if p > 0 else max(x, -1))", None),
        ("y = x / (sum(x, -1) if p > 0 else sum(x * x, -1))", "divide_by_total"),
    ],
)
def test_which_divisions_are_calls(forward, function):
    op = load(forward, attrs="{p: {type: float, default: 0.5}}")
    assert re.findall(r"(divide\w*)\(", forward_text(op, "cuda")) == [function] * bool(function)
    assert "divide" not in forward_text(op, "cpu")


@pytest.mark.parametrize(
    ("op", "kind", "param", "operands", "expected"),
    [
        ("const", Kind.REAL, -np.inf, [], "Real(-INF)"),
        ("const", Kind.BOOL, True, [], "true"),
        ("const", Kind.DTYPE, "float16", [], "DType::float16"),
        ("subtract", Kind.REAL, None, ["a[v]", "b - c"], "a[v] - (b - c)"),
        ("negative", Kind.REAL, None, ["-a"], "-(-a)"),
        ("multiply", Kind.REAL, None, ["Real(-2)", "p.a"], "Real(-2) * p.a"),
        ("logical_and", Kind.BOOL, None, ["a", "b"], "a && b"),
        ("where", Kind.REAL, None, ["c", "a", "b"], "where(c, a, b)"),
        ("select", Kind.REAL, None, ["c", "a", "b"], "c ? a : b"),
        ("to_real", Kind.REAL, None, ["a"], "Real(a)"),
    ],
)
def test_one_node_is_spelt_without_a_program(op, kind, param, operands, expected):
    assert cpp.expression(op, kind, param, operands, "cuda") == expected
