"""Correct opdefs pass `check`, and each planted error fails it."""

import numpy as np
import pytest

import opgen
from opgen.tools.check import run
from opgen.tools.check.subject import Subject


def opdef(forward, backward=None, inputs="[x]", outputs="[y]", **more):
    def block(text):
        return "|\n" + "".join(f"  {line}\n" for line in text.split("; "))

    keys = {"inputs": inputs, "outputs": outputs, **more, "forward": block(forward)}
    keys |= {"backward": block(backward)} if backward else {}
    return "\n".join(f"{key}: {value}" for key, value in keys.items())


def report(text, reference=None, backends=("numpy",), dtypes=("float32", "float64")):
    return run.check_op(Subject(opgen.loads(text)), backends, dtypes, reference)


ALPHA = "{alpha: {type: float, default: 1.0}}"
MODE = "{mode: {type: enum, choices: [a, b, c], default: a}, alpha: {type: float, default: 1.0}}"
AXIS = "{axis: {type: axis, default: -1}}"
ELU = "y = where(x > 0, x, alpha * expm1(x))"
SOFTMAX = "e = exp(x - max(x, axis)); y = e / sum(e, axis)"
CAP = "{cap: {type: float, default: 30}}"
SOFT_CAP = "y = cap * tanh(x / cap)"
RMS = "r = rsqrt(mean(x * x, -1) + {}); y = x * r"
WITHOUT_EPS = "q = rsqrt(mean(x * x, -1)); dx = q * dy - x * q**3 * mean(dy * x, -1)"
CLAMPED = "n = sqrt(sum(x * x, -1)); m = maximum(n, {}); y = x / m"
WITHOUT_CLAMP = "dx = (dy - y * sum(dy * y, -1)) / m"
UNCLAMPED_MIN = "at = abs(x) == min(abs(x), -1); dx = dy * sign(x) * at / sum(at, -1)"

CORRECT = {
    "log": opdef("y = log(x) * sqrt(x)", "dx = dy * (1 + 0.5 * log(x)) / sqrt(x)"),
    "narrow domain": opdef("y = acosh(x) + asin(x - 1.5)"),
    "kink the other way": opdef("y = maximum(x, 0)", "dx = where(x >= 0, dy, 0)"),
    "abs": opdef("y = abs(x) ** 1.5", "dx = dy * 1.5 * sign(x) * sqrt(abs(x))"),
    "jumps": opdef("y = x - floor(x) + sign(x) + x % 0.3 + x // 0.7", "dx = 2 * dy"),
    "overflow inside": opdef("y = x * exp(x) / (exp(x) + exp(2 * x))"),
    "naive backward": opdef("y = sigmoid(x)", "e = exp(x); dx = dy * e / (1 + 2 * e + e * e)"),
    "cancellation": opdef("y = (1 - cos(x)) / x**2 + (sqrt(x * x + 1) - x)"),
    "saved y": opdef("y = tanh(x)", "dx = dy * (1 - y * y)", saves="[y]"),
    "saved y, derived": opdef("y = exp(x)", saves="[y]"),
    "typed constants": opdef(
        "y = 0.5 * x * (1 + erf(x / sqrt(2)))",
        "dx = dy * (0.5 * (1 + erf(x * 0.70710678)) + x * 0.39894228 * exp(-x * x / 2))",
    ),
    "snake": opdef(
        "y = x + sin(alpha * x) ** 2 / alpha", "dx = dy * (1 + sin(2 * alpha * x))", attrs=ALPHA
    ),
    "poles": opdef("y = tan(x) + 1 / x + atanh(x / 8) + log1p(x / 9) + rsqrt(abs(x))"),
    "two arguments": opdef(
        "y = atan2(a, b) + hypot(a, b) + logaddexp(a, b) + copysign(a, b)", inputs="[a, b]"
    ),
    "powers": opdef("y = a ** b + xlogy(b, a)", inputs="[a, b]"),
    "straight through": opdef("y = surrogate(rint(4 * x) / 4, clip(x, -1, 1))", None),
    "written surrogate": opdef("y = surrogate(sign(x), tanh(x))", "dx = dy / cosh(x) ** 2"),
    "surrogate inside": opdef("y = atan(surrogate(1, x))"),
    "stop_gradient": opdef("y = x * stop_gradient(sin(x))", "dx = dy * sin(x)"),
    "cast": opdef("y = cast(x * 1.1, float16) ** 2", "dx = dy * 2.2 * cast(x * 1.1, float16)"),
    "narrow output": opdef("y = exp(x)", "dx = dy * y", outputs="{y: {dtype: float16}}"),
    "noise": opdef("y = x * (1 + alpha * normal()) + uniform()", attrs=ALPHA),
    "quantise": opdef(
        "q = clip(rint(x / 0.05), -128, 127); big = abs(x) > 6.4",
        outputs="{q: {dtype: int8}, big: {}}",
    ),
    "ints and bools": opdef(
        "y = where(m, x * n, n // 3 + n % 4); k = n * n - m",
        inputs="{x: {}, n: {dtype: int}, m: {dtype: bool}}",
        outputs="[y, k]",
    ),
    "only ints": opdef("y = n / 2", inputs="{n: {dtype: int}}"),
    "no gradient": opdef("y = floor(x * 3)") + "\nbackward: none",
    "softmax": opdef(SOFTMAX, "dx = y * (dy - sum(dy * y, axis))", attrs=AXIS, saves="[y]"),
    "max of a product": opdef("y = x / max(abs(x * 1.1), axis)", attrs=AXIS),
    "variance": opdef("y = mean(x * x, axis) - mean(x, axis) ** 2", attrs=AXIS),
    "cosine": opdef("y = sum(a * b, -1) * rsqrt(sum(a * a, -1) * sum(b * b, -1))", inputs="[a, b]"),
    "pieces": opdef("a, b, c = split(x, 3, -1); y = concat([a * b, c * index(c, -1)], -1)"),
    "bias": opdef("y = (x + b) * x", "dx = dy * (2 * x + b); db = dy * x", inputs="[x, b]"),
    "required": opdef(
        "y = x ** n + sum(x, -1)",
        attrs="{n: {type: int}}",
        require="[n > 6, ndim(x) == 3, 'size(x, -1) == 3']",
    ),
    "index": opdef("y = x * index(x, -1)"),
    "size": opdef("y = x / size(x, 1)"),
    "first row": opdef("y = where(index(x, 0) == 0, 0, x)"),
    "size in a surrogate": opdef("y = surrogate(x, x / size(x, 1))"),
    "causal softmax": opdef(
        "z = where(index(x, -1) <= index(x, -2), x, -inf); e = exp(z - max(z, -1)); "
        "y = e / sum(e, -1)",
        "dx = y * (dy - sum(dy * y, -1))",
    ),
    "soft-cap": opdef(SOFT_CAP, attrs=CAP),
    "soft-cap by a reciprocal": opdef("k = 1 / cap; y = cap * tanh(x * k)", attrs=CAP),
    "other poles": opdef("y = tanh(x * cap**-0.5) + sigmoid(x + log(cap))", attrs=CAP),
    "rms norm": opdef(RMS.format(1e-6), "dx = r * dy - x * r**3 * mean(dy * x, -1)"),
    "clamped norm": opdef(CLAMPED.format(0.1), "dx = (dy - (n > 0.1) * y * sum(dy * y, -1)) / m"),
}
OVERFLOWING = ["naive backward"]

WRONG = {
    "eps left out": opdef(RMS.format(1e-5), WITHOUT_EPS),
    "smaller eps left out": opdef(RMS.format(1e-6), WITHOUT_EPS),
    "tiny eps left out": opdef(RMS.format(1e-20), WITHOUT_EPS),
    "eps left out along axis 0": opdef(
        RMS.format(1e-6).replace("-1)", "0)"), WITHOUT_EPS.replace("-1)", "0)")
    ),
    "eps left out of one choice": opdef(
        RMS.format(1e-9),
        "q = rsqrt(mean(x * x, -1)) if mode == 'c' else r; "
        "dx = q * dy - x * q**3 * mean(dy * x, -1)",
        attrs=MODE,
    ),
    "clamp left out": opdef(CLAMPED.format(0.1), WITHOUT_CLAMP),
    "tiny clamp left out": opdef(CLAMPED.format(1e-12), WITHOUT_CLAMP),
    "upper clamp left out": opdef("y = minimum(min(abs(x), -1), 2e2)", UNCLAMPED_MIN),
    "right on two axes only": opdef(
        "y = x - mean(x, 0)", "dx = dy - mean(dy, -2)", require="[ndim(x) >= 2]"
    ),
    "beside a pole not taken": opdef(
        "y = where(cap == 0, x, cap * tanh(x / cap))",
        "dx = where(cap == 0, 0, dy / cosh(x / cap) ** 2)",
        attrs=CAP,
    ),
    "flipped sign": opdef(ELU, "dx = where(x > 0, dy, -dy * alpha * exp(x))", attrs=ALPHA),
    "missing factor": opdef(ELU, "dx = where(x > 0, dy, dy * exp(x))", attrs=ALPHA),
    "missing cotangent": opdef("y = sin(x)", "dx = cos(x)"),
    "off by 1%": opdef("y = sin(x)", "dx = 1.01 * dy * cos(x)"),
    "off by 0.01%": opdef("y = exp(x)", "dx = 1.0001 * dy * y", saves="[y]"),
    "negative alpha": opdef(ELU, "dx = where(y > 0, dy, dy * (y + alpha))", attrs=ALPHA),
    "large alpha": opdef("y = alpha * x", "dx = dy * (alpha if alpha < 50 else 50)", attrs=ALPHA),
    "one choice": opdef("y = x * x", "dx = dy * x * (3 if mode == 'c' else 2)", attrs=MODE),
    "one choice and negative alpha": opdef(
        "y = alpha * x", "dx = dy * (abs(alpha) if mode == 'b' else alpha)", attrs=MODE
    ),
    "beyond 5": opdef("y = tanh(x)", "dx = where(abs(x) > 5, 0, dy / cosh(x) ** 2)"),
    "beyond 500": opdef("y = x * x", "dx = 2 * dy * clip(x, -500, 500)"),
    "narrow band": opdef("y = x * x", "dx = where((x > 7.3) & (x < 7.4), 0, 2 * dy * x)"),
    "NaN": opdef("y = x * abs(x)", "dx = 2 * dy * sqrt(x) ** 2"),
    "undeclared surrogate": opdef("y = rint(x)", "dx = dy"),
    "mask forgotten": opdef("y = where(uniform() > 0.5, 2 * x, 0)", "dx = 2 * dy"),
    "broadcast": opdef("y = x + b", "dx = dy; db = dy * size(b) / size(dy)", inputs="[x, b]"),
    "absent input": opdef(
        "y = 2 * x if w is None else x * w",
        "dx = dy if w is None else dy * w; dw = dy * x",
        inputs="{x: {}, w: {default: null}}",
    ),
    "second output": opdef("y = sin(x); z = x * x", "dx = dy * cos(x) + dz * x", outputs="[y, z]"),
    "sum left out": opdef(SOFTMAX, "dx = y * (dy - dy * y)", attrs=AXIS),
    "wrong axis": opdef(SOFTMAX, "dx = y * (dy - sum(dy * y, -1))", attrs=AXIS),
    "mean for sum": opdef("y = mean(x * x)", "dx = 2 * dy * x / (size(x) + 1)"),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_op_passes(name):
    found = report(CORRECT[name])
    assert not found.failures, found.message
    verdicts = {check: tally.verdict for check, tally in found.summary().items()}
    assert verdicts.pop("NaN or inf", None) == ("note" if name in OVERFLOWING else None)
    assert set(verdicts.values()) == {"ok"}


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_op_passes_on_every_back_end(name):
    opgen.check(opgen.loads(CORRECT[name]))


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backward_fails_both_comparisons(name):
    verdicts = {k: t.verdict for k, t in report(WRONG[name], dtypes=["float32"]).summary().items()}
    assert verdicts == {"numpy": "ok", "derived gradient": "FAILED", "finite differences": "FAILED"}


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        ("y = sum(x, -1, keepdims=False)", "dx = dy", "do not broadcast"),
        ("a, b = split(x, 2, -1); y = a * b", "dx = dy * b", "do not broadcast"),
        ("y = x - mean(x, 0)", "dx = dy - mean(dy, -2)", "axis -2 is out of range"),
        ("y = x * x", "dx = 2 * x * dy * size(x, 2) / size(x, -1)", "axis 2 is out of range"),
    ],
)
def test_a_backward_whose_shapes_do_not_fit_fails_at_its_line(forward, backward, words):
    found = report(opdef(forward, backward), dtypes=["float32"])
    (failure,) = [each for each in found.failures if each.check == "backward"]
    assert words in failure.message
    assert [line.split(": ")[-1] for line in failure.lines] == [backward]


def test_a_shape_mistake_is_blamed_on_its_own_gradient():
    text = opdef("y = sum(a * b, -1, keepdims=False)", "da = expand_dims(dy, -1) * b; db = dy * a")
    found = report(text.replace("[x]", "[a, b]"), dtypes=["float32"])
    assert [each.output for each in found.failures if each.check == "backward"] == ["db"]


def test_a_backward_that_is_nan_at_one_point_gets_a_note():
    found = report(opdef("y = abs(x)", "dx = dy * x / abs(x)"), dtypes=["float32"])
    (note,) = found.notes
    assert not found.failures
    assert (note.inputs["x"], note.expected) == (0, 0)


def test_a_backward_gets_no_note_where_the_forward_overflows_too():
    text = opdef("y = sqrt(x * x * x * x * x * x * x * x)", "dx = 4 * dy * y / x + 0 * y")
    assert not report(text + "\nsamples: {ranges: {x: [1, 1e6]}}", dtypes=["float32"]).notes


def test_finite_differences_see_through_a_called_op(tmp_path):
    (tmp_path / "inner.yaml").write_text(WRONG["off by 1%"])
    (tmp_path / "outer.yaml").write_text(opdef("y = sum(inner(x), -1)"))
    found = run.check_op(Subject(tmp_path / "outer.yaml"), ["numpy"], ["float32"])
    assert [failure.check for failure in found.failures] == ["finite differences"]


def test_the_failing_input_is_small_and_really_fails():
    (failure,) = report(WRONG["beyond 5"]).failures
    x = failure.inputs["x"]
    assert 5 < abs(x) < 5.3
    assert (failure.inputs["dy"], failure.got) == (1, 0)
    assert failure.expected == pytest.approx(1 / np.cosh(x) ** 2)


def test_a_failing_reduction_shrinks_to_a_short_row():
    (failure,) = report(WRONG["sum left out"]).failures
    assert np.size(failure.inputs["x"]) == 2


def test_an_op_with_no_domain_does_not_pass():
    nowhere = opdef("y = sqrt(1e-6 - (x - 1234.5) ** 2)")
    assert "samples" in report(opdef("y = sqrt(-1 - x * x) + nan")).message
    assert not report(nowhere + "\nsamples: {ranges: {x: [1234.4995, 1234.5005]}}").failures


def test_a_reference_without_eps_fails():
    def rms_norm(x):
        return x / np.sqrt(np.mean(x * x, -1 if x.ndim else None, keepdims=True))

    (failure,) = report(opdef(RMS.format(1e-6)), rms_norm, dtypes=["float32"]).failures
    assert "differs between op and reference" in failure.message


def elu(x, alpha):
    return np.where(x > 0, x, alpha * (np.exp(x) - 1))


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        (opdef(ELU, attrs=ALPHA), elu),
        (opdef(ELU, attrs=ALPHA), lambda x, a: elu(x, a).astype(np.float32)),
        (opdef("y = log(x)"), np.log),
        (opdef(SOFT_CAP, attrs=CAP), lambda x, cap: cap * np.tanh(x * (1 / cap))),
        (opdef("y = log1p(exp(x))"), lambda x: np.log(1 + np.exp(x))),
        (opdef("y = -logaddexp(x, 0)"), lambda x: np.log(1 - 1 / (1 + np.exp(-x)))),
        (opdef("y = 2 * x; big = x > 1", outputs="[y, big]"), lambda x: (2 * x, x > 1)),
        (
            opdef(SOFTMAX, attrs=AXIS),
            lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
        ),
    ],
)
def test_a_right_reference_passes(text, reference):
    found = report(text, reference, dtypes=["float32"])
    assert found.summary()["reference"].verdict == "ok", found.message


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x, alpha: elu(x, abs(alpha)), "alpha = -0.75"),
        (lambda x, alpha: 1.0001 * elu(x, alpha), "differs between op and reference"),
        (lambda x, alpha: elu(np.minimum(x, 5), alpha), "reference: y = 5.0"),
        (lambda x, alpha: elu(x, alpha).sum(), "shape"),
        (lambda x, alpha: (x, x), "gave 2 results"),
        (lambda x: x, "raised TypeError"),
    ],
)
def test_a_wrong_reference_fails(reference, words):
    (failure,) = report(opdef(ELU, attrs=ALPHA), reference, dtypes=["float32"]).failures
    assert failure.check == "reference"
    assert words in failure.message
