"""Every peer computes what opgen computes: from an op's formula, and in its own form."""

import numpy as np
import pytest

from benchmarks import model_workloads, workloads
from opgen.language import folder, library
from opgen.runtime.op import op_of
from opgen.tools import samples
from opgen.tools.bench import agreement, peers
from opgen.tools.bench.cases import DIRECTIONS, SEED, Workload
from opgen.tools.bench.devices import Host, installed
from opgen.tools.bench.forms import Absent
from opgen.tools.bench.runner import Runner
from tests.language.indexing_cases import CASES
from tests.language.indexing_cases import case as formula

LIBRARIES = ["numpy", *(pytest.param(name, marks=pytest.mark.peers) for name in ("torch", "jax"))]
SNAKE = """
name: elu
inputs: [x]
outputs: [y]
attrs: {rate: {type: float, default: 2}, odd: {type: bool, default: false}}
forward: y = x + (cos(x) if odd else sin(x * (rate + 1)))
"""


@pytest.fixture
def device(monkeypatch):
    """opgen's side runs on `numpy`, so nothing is compiled."""
    monkeypatch.setattr("opgen.set_num_threads", lambda count: None)
    found = Host(2)
    found.backend = "numpy"
    return found


def load(name, device):
    if not installed(name):
        pytest.skip(f"{name} is not installed")
    return peers.load([name], device)[0]


def disagreements(workload, peer, directions=DIRECTIONS):
    for case in workload.cases("op", 0, directions):
        peer.start(case.dtype)
        seeds = range(SEED, SEED + (16 if case.draws else 1))
        ours = [agreement.sample(case.ours(seed)()) for seed in seeds]
        entry = case.theirs(peer)
        with np.errstate(all="ignore"):
            theirs = agreement.sample(entry.call())
        if problem := agreement.difference(theirs, ours, case.dtype):
            yield f"{workload.operation.name} {case.direction}: {problem}\n{entry.source}"
        if entry.keeping:
            ours = [agreement.sample(case.forward.ours(seed)()) for seed in seeds]
            if problem := agreement.difference(
                agreement.sample(entry.keeping())[:1], ours, "float32"
            ):
                yield f"{workload.operation.name}, the forward that keeps: {problem}"


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("own_form", [False, True])
def test_peers_agree_on_the_library(name, own_form, device):
    peer, problems = load(name, device), []
    for op in peer.forms() if own_form else library.built_in():
        operation = library.built_in()[op]
        workload = Workload(operation, samples.example(operation, 2048), "float32", device)
        workload.built_in = own_form
        problems += disagreements(workload, peer)
    assert not problems


def published(name, dtype, device):
    """The op with the arguments that the benchmarks give it, if they time it."""
    operation = library.built_in()[name]
    if name in model_workloads.SET:
        return model_workloads.workload(name, 2**15, dtype, device)
    if name in workloads.SET:
        return Workload(operation, workloads.arguments(name, 4096, dtype), dtype, device)
    given = samples.example(operation, 2048, dtype)
    if name == "bias_gelu":
        given["bias"] = given["x"][0]
    return Workload(operation, given, dtype, device)


@pytest.mark.peers
def test_onnx_runtime_agrees_on_each_op_that_it_has(device):
    peer = load("onnxruntime", device)
    found = [published(name, "float32", device) for name in peer.forms()]
    assert not [problem for each in found for problem in disagreements(each, peer, ["forward"])]


@pytest.mark.peers
def test_onnx_runtime_computes_anew_in_each_call(device):
    workload = published("sigmoid", "float32", device)
    call = next(workload.cases("", 0, ["forward"])).theirs(load("onnxruntime", device)).call
    call()[0][...] = 7
    assert 0 < call()[0].min() < call()[0].max() < 1


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "dtype", "direction"),
    [
        ("gelu", "float32", "backward"),
        ("gelu", "bfloat16", "forward"),
        ("elu", "float64", "forward"),
        ("logcumsumexp", "float32", "forward"),
    ],
)
def test_onnx_runtime_is_silently_absent_where_it_has_no_op(name, dtype, direction, device, capfd):
    peer = load("onnxruntime", device)
    (case,) = published(name, dtype, device).cases(name, 0, [direction])
    with pytest.raises(Absent):
        case.theirs(peer).call()
    result = Runner(device, [peer], 0).run(case)
    assert (list(result.timings), result.left_out) == (["opgen"], {})
    assert capfd.readouterr() == ("", "")


GIVEN_MORE = {"bias_dropout_add", "softmax", "rms_norm", "layer_norm", "cross_entropy"}


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_backward_is_marked_where_it_is_given_more_than_opgens(name, device):
    peer = load(name, device)
    cases = [next(workloads.cases(op, 64, "float32", device, ["backward"])) for op in workloads.SET]
    also = {"numpy": {"elu", "gelu", "gelu_tanh", "swiglu"}, "torch": {"swiglu"}, "jax": set()}
    assert {each.name for each in cases if each.theirs(peer).given_more} == GIVEN_MORE | also[name]


def workload_of(example, device):
    arguments = dict(zip(example.shapes, example.arguments(np.float32)))
    return Workload(op_of(example.op())[0].operation, arguments, "float32", device)


LONG_ROWS = formula("recur(a, x, 0, reverse=True)", a=(5, 130), x=(5, 130))  # which take a loop


@pytest.mark.parametrize("name", LIBRARIES)
def test_peers_agree_on_lookups_scans_and_ranks(name, device):
    peer = load(name, device)
    # JAX compiles each step, and shares all but a few spellings with NumPy.
    examples = [LONG_ROWS, *list(CASES.values())[:: 3 if name == "jax" else 1]]
    assert not [each for e in examples for each in disagreements(workload_of(e, device), peer)]


def test_a_peer_tests_no_index_that_is_valid(device):
    def source(low):
        workload = workload_of(formula("t[i]", t=(11, 40), i=((30,), low, 11)), device)
        return "".join(
            each.theirs(load("numpy", device)).source for each in workload.cases("", 0, DIRECTIONS)
        )

    assert "xp.take(t, i, 0)" in source(0)
    assert "where" not in source(0)
    assert "where" in source(-11)


def test_a_table_counts_with_the_rows_that_are_read(device):
    operation = op_of(formula("2 * t[i]", t=(), i=((), 0, 1)).op())[0].operation
    given = {"t": np.ones((100, 8), np.float32), "i": np.array([3, 7, 3])}
    cases = Workload(operation, given, "float32", device).cases("", 0, DIRECTIONS)
    assert [each.unread_bytes() for each in cases] == [98 * 32, 100 * 32]


def sources(operation, arguments, device):
    cases = Workload(operation, arguments, "float32", device).cases("op", 8, ["forward"])
    return next(cases).theirs(load("numpy", device)).source


def test_a_users_op_gets_its_formula_with_host_values_resolved(device):
    source = sources(folder.load_text(SNAKE), {"x": np.ones(8, np.float32)}, device)
    assert "xp.sin(x * 3.0)" in source or "xp.sin(3.0 * x)" in source
    assert "cos" not in source


def test_an_own_form_is_used_only_for_the_attributes_it_supports(device):
    softmax, x = library.built_in()["softmax"], np.ones((4, 4), np.float32)
    assert not sources(softmax, {"x": x}, device)
    assert "xp.exp" in sources(softmax, {"x": x, "axis": 0}, device)


def test_a_peers_gradient_does_not_pay_for_drawing_the_mask_again(device):
    text = "{inputs: [x], outputs: [y], forward: 'y = where(uniform() > 0.5, x, 0)'}"
    workload = Workload(folder.load_text(text), {"x": np.ones(256, np.float32)}, "float32", device)
    forward, backward = (
        each.theirs(load("numpy", device)) for each in workload.cases("op", 256, DIRECTIONS)
    )
    assert not np.array_equal(forward.call(), forward.call())
    assert np.array_equal(backward.call(), backward.call())
    y, mask = backward.keeping()
    assert backward.given_more
    assert np.array_equal(y, mask)


def test_wrong_values_shapes_and_distributions_are_noticed():
    def drop(seed, rate):
        return agreement.sample((np.random.default_rng(seed).random(4096) > rate) * 1.0)

    x = np.linspace(1, 2, 64)
    ours = [agreement.sample(x)]
    assert agreement.difference(agreement.sample(x + 1e-6), ours, "float32") is None
    assert "differs" in agreement.difference(agreement.sample(x * 1.02), ours, "float32")
    assert "shape" in agreement.difference(agreement.sample(x[1:]), ours, "float32")
    runs = [drop(seed, 0.1) for seed in range(16)]
    assert agreement.difference(drop(99, 0.1), runs, "float32") is None
    assert "distribution" in agreement.difference(drop(99, 0.2), runs, "float32")
