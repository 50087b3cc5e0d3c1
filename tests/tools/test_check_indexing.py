"""`check` passes right lookups, scans and ranks, and fails wrong gradients and kernels of them."""

import numpy as np
import pytest

import opgen
from opgen.ir import numpy_math as nm
from opgen.ir.index_maps import Scanned
from opgen.tools.check import cases, run, scans
from opgen.tools.check.bounds import FLOAT32, Bounds
from opgen.tools.check.subject import Subject
from tests.language.indexing_cases import CASES
from tests.tools.test_check_verdicts import opdef, report

TABLE = "{t: {}, i: {dtype: int}}"
SLOTS = "{b: {}, i: {dtype: int}, v: {}}"
ROWS = "y = gather(t, i[..., None], -2, fill=0)"
ADDED = "dt = scatter(0 * t, i[..., None], dy, -2, {})"
WRAPPED = "dt = scatter(0 * t, expand_dims({}, range(1 - ndim(t), 0)), dy, 0, add=True)"
RECUR = "g = recur(shift(a, {}, -1), dy, -1, reverse=True); dx = g; da = g * shift(y, {}, -1)"
TOP = "i = argtopk(x, 3, -1); y = gather(x, i, -1)"
CUMMAX = "at = cummax(where(x {} shift(y, 1, -1, fill=-inf), index(x, -1), 0), -1); "
CUMMAX += "dx = scatter(0 * x, at, dy, -1, add=True)"
SAME = "ndim(a) == ndim(x) and size(a) == size(x)"


def recurrence(*steps):
    return opdef("y = recur(a, x, -1)", RECUR.format(*steps), "[a, x]", require=f"[{SAME}]")


def quick(subject):
    """The first case alone, on the `numpy` back end."""
    first = cases.branch_cases(subject)[:1]
    trials = [*run.kernel_trials(subject, ["numpy"], first), *run.gradient_trials(subject, first)]
    return run.run(subject, trials)


# A right backward, and wrong ones.
GRADIENTS = {
    "repeats": [opdef(ROWS, ADDED.format(how), TABLE) for how in ("add=True", "unique=True")],
    "negative ids": [
        opdef("y = t[i]", WRAPPED.format(ids), TABLE)
        for ids in ("where(i < 0, i + size(t, 0), i)", "i")
    ],
    "overwritten slots": [
        opdef("y = scatter(b, i, v, 0)", f"dv = gather(dy, i, 0, fill=0); db = {db}", SLOTS)
        for db in ("scatter(dy, i, 0, 0)", "dy")
    ],
    "a shift": [opdef("y = shift(x, 2, -1)", f"dx = shift(dy, {by}, -1)") for by in (-2, 2)],
    "a running sum": [
        opdef("y = recur(1, x, -1)", f"dx = recur(1, dy, -1, {back})") for back in (True, False)
    ],
    "a recurrence": [recurrence(-1, 1), recurrence(0, 1), recurrence(-1, 0)],
    "the largest": [
        opdef(TOP, f"dx = scatter(0 * x, i, {dy}, -1)") for dy in ("dy", "dy[..., ::-1]")
    ],
    "the earliest of a tie": [opdef("y = cummax(x, -1)", CUMMAX.format(op)) for op in (">", "<")],
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_only_the_right_backward_passes(name):
    right, *wrong = (quick(Subject(opgen.loads(text))) for text in GRADIENTS[name])
    assert not right.failures, right.message
    assert {tally.verdict for tally in right.summary().values()} == {"ok"}
    for each in wrong:
        assert [failure.check for failure in each.failures] == ["derived gradient"]


def test_gradients_are_not_judged_where_different_indices_name_one_unique_slot():
    forward = "y = scatter(b, where(i < 0, i + size(b, 0), i) // 2, v, 0, unique=True)"
    found = quick(Subject(opgen.loads(opdef(forward, inputs=SLOTS))))
    assert not found.failures, found.message


def _highest_of_ties(right, x, axis, k):
    return x.shape[axis[0]] - 1 - right(np.flip(x, axis), axis, k)


def _in_half_precision(right, a, b, axis, reverse):
    return right(np.float16(a), np.float16(b), axis, reverse).astype(b.dtype)


def _reading_the_first_factor(right, a, b, axis, reverse):
    return right(a, b + 0 * a, axis, reverse)


def _put_twice(right, base, i, x, axis, how):
    return right(right(base, i, 0 * x, axis, "put"), i, x, axis, "add")


# The function of the `numpy` back end, a formula that calls it, and what it does instead.
FAULTS = {
    "wraps": ("gather", ROWS, lambda f, x, i, axis: f(x, np.where(i == -1, 0, i), axis)),
    "reads at n": ("gather", ROWS, lambda f, x, i, a: f(x, i - (i == x.shape[a[0]]), a)),
    "narrows an index": ("gather", ROWS, lambda f, x, i, axis: f(x, i.astype(np.int32), axis)),
    "loses repeats": ("scatter", ROWS, lambda f, *args, how: f(*args, how="put")),
    "clips a slot": ("scatter", ROWS, lambda f, b, i, *r, how: f(b, i.clip(0), *r, how=how)),
    "adds unique slots": ("scatter", "y = scatter(t, i, exp(t), 0, unique=True)", _put_twice),
    "shifts the other way": ("shift", "y = shift(t, 1, 0)", lambda f, x, by, a: f(x, -by, a)),
    "rounds a scan": ("recur", "y = recur(1, t, -1)", _in_half_precision),
    "rounds a recurrence": ("recur", "y = recur(tanh(t), t, -1)", _in_half_precision),
    "reads a[0]": ("recur", "y = recur(sqrt(t), t, 0)", _reading_the_first_factor),
    "skips NaN": ("cummax", "y = cummax(t, -1)", lambda f, x, a: np.fmax.accumulate(x, a[0])),
    "breaks ties upwards": ("argtopk", "y = argtopk(t, 9, -1)", _highest_of_ties),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_fails(name, monkeypatch):
    function, forward, fault = FAULTS[name]
    subject = Subject(opgen.loads(opdef(forward, inputs=TABLE)))
    assert not quick(subject).failures
    right = getattr(nm, function)
    monkeypatch.setattr(nm, function, lambda *args, **more: fault(right, *args, **more))
    assert "numpy" in [failure.check for failure in quick(subject).failures]


def test_a_failure_is_cut_down_with_its_indices():
    (failure,) = quick(Subject(opgen.loads(GRADIENTS["repeats"][1]))).failures
    assert np.size(failure.inputs["t"]) <= 2
    assert failure.inputs["i"] in ([0, 0], [1, 1])


def test_a_reference_meets_only_valid_indices():
    found = report(
        opdef(
            "y = gather(t, i[..., None], 0)", inputs=TABLE, require="[ndim(t) == 2, ndim(i) == 1]"
        ),
        lambda t, i: t[i],
    )
    assert not found.failures, found.message


@pytest.mark.parametrize("how", ["sum", "linear"])
def test_a_scan_may_go_in_steps_or_as_a_tree_and_is_still_held_closely(how):
    rng, count = np.random.default_rng(0), 4096
    a = np.ones(count, np.float32) if how == "sum" else np.float32(rng.uniform(0.9, 1, count))
    b = np.full(count, 0.1, np.float32)  # whose rounding errors do not cancel
    args = [Bounds.exactly(each.astype(np.float64)) for each in (a, b)]
    bounds = scans.scanned(FLOAT32, Scanned(-1, how, False), args)
    steps, tree, factor = b.copy(), b.copy(), a.copy()
    for t in range(1, count):
        steps[t] += a[t] * steps[t - 1]
    for span in 2 ** np.arange(12):
        tree[span:] += factor[span:] * tree[:-span]
        factor[span:] = factor[span:] * factor[:-span]
    assert np.all(bounds.admits(Bounds.exactly(steps)) & bounds.admits(Bounds.exactly(tree)))
    assert not np.any(bounds.admits(Bounds.exactly(steps * 1.001)))


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in CASES if name != "two groupings"])
def test_each_example_passes_with_no_hints(name):
    found = quick(Subject(CASES[name].op()))
    assert not found.failures, found.message
    assert found.summary()["numpy"].verdict == "ok"
