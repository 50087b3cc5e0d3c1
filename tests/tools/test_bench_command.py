"""`opgen bench` and the tables of benchmarks/ run, and their arithmetic is right."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from opgen.cli import main
from opgen.tools.bench import peers, report, timing
from opgen.tools.bench.cases import Case, Entry
from opgen.tools.bench.devices import Host
from opgen.tools.bench.runner import Result, Runner, WrongResult

ROOT = Path(__file__).resolve().parents[2]
OPDEF = "{inputs: [x], outputs: [y], attrs: {a: {type: float, default: 1}}, forward: y = a * x * x}"


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr("opgen.set_num_threads", lambda count: None)
    monkeypatch.setattr(Host, "confine", lambda self: None)
    return Host(2)


def test_a_users_op_gives_a_table_json_and_a_chart(tmp_path):
    (tmp_path / "bowl.yaml").write_text(OPDEF)
    text = python(
        *("-m", "opgen", "bench", tmp_path / "bowl.yaml", "--size=1K", "--peers=numpy"),
        *("--attr=a=2.5", "--rounds=2", "--source", "--threads=1"),
        *("--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"),
    )
    assert "bowl(a=2.5) backward" in text
    forward, backward = json.loads((tmp_path / "out.json").read_text())["results"]
    assert "2.5 * x" in forward["formulas"]["numpy"]
    assert set(backward["timings"]) == {"opgen", "numpy"}
    assert (forward["traffic"], backward["traffic"]) == (2 * 4096, 3 * 4096)
    assert "bowl(a=2.5) forward" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--size=lots", "not a number of elements"),
        ("--size=0", "not a number of elements"),
        ("--dtype=int8", "choose from"),
        ("--attr=rate=1", "the attributes are"),
        ("--attr=p=2", "0 <= p <= 1"),
        ("--peers=numba", "no peer `numba`"),
        ("--plot=chart.txt", "must end in"),
    ],
)
def test_a_bad_option_is_explained(option, message, device):
    result = CliRunner().invoke(main, ["bench", "dropout", "--size=64", "--peers=none", option])
    assert result.exit_code != 0
    assert message in result.output


def test_contenders_take_turns_and_a_hopeless_one_is_retired(monkeypatch):
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)
    costs, order = {"a": 0.01, "b": 0.02, "slow": 1.0}, []

    def scripted(call, count):
        order.append(call())
        return costs[call()] * count

    found = timing.race({name: lambda name=name: name for name in costs}, 5, scripted)
    assert [set(order[at : at + 3]) for at in (0, 3, 6)] == [set(costs)] * 3
    assert len({order[0], order[3], order[6]}) == 3
    assert {name: each.rounds for name, each in found.items()} == {"a": 5, "b": 5, "slow": 3}
    assert {name: each.median for name, each in found.items()} == pytest.approx(costs)


def test_the_summary_takes_the_fastest_peer_case_by_case():
    def result(name, **medians):
        timings = {peer: timing.summarise([value]) for peer, value in medians.items()}
        return Result(name, "forward", "float32", 64, 8, 1.0, timings, {}, {})

    results = [result("a", opgen=1, torch=8, jax=9), result("b", opgen=2, torch=4, jax=1)]
    row = report.summary_table({"64": results}).splitlines()[-1]
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["64", "2", "2.00", "0.50 (b forward)", "4.00", "2.00 (b forward)"]
    assert Result.from_plain(json.loads(json.dumps(results[0].plain()))) == results[0]


@pytest.mark.parametrize("directions", [["forward", "backward"], ["backward"]])
def test_a_backward_that_is_given_more_counts_with_the_forward_that_keeps(
    directions, device, monkeypatch
):
    monkeypatch.setattr(timing, "wait_until_idle", lambda: None)
    monkeypatch.setattr(Runner, "limit", lambda self, traffic: 1.0)
    timed = []
    device.clock = lambda call, count: timed.append(call.cost) or call.cost * count

    def costing(cost):
        def call():
            return np.ones(4)

        call.cost = cost
        return call

    def case(direction, ours, **theirs):
        calls = (lambda seed: costing(ours)), (lambda peer: theirs[peer.name])
        return Case("op", direction, "float32", 4, False, *calls)

    forward = case("forward", 1, torch=Entry(costing(3)), jax=Entry(costing(5)))
    stored = Entry(costing(2), given_more=True, keeping=costing(10))
    backward = case("backward", 4, torch=stored, jax=Entry(costing(6)))._replace(forward=forward)
    contenders = [peers.Peer(device) for _ in range(2)]
    contenders[0].name, contenders[1].name = "torch", "jax"
    runner = Runner(device, contenders, 1)
    *_, result = [runner.run(each) for each in (forward, backward) if each.direction in directions]
    assert sorted(timed) == [1, 2, 3, 4, 5, 6, 10]  # Nothing is timed twice.
    assert (result.ratio(), result.score(), result.score("torch")) == (2 / 4, 11 / 5, 12 / 5)
    assert "2.20 (op forward + backward)" in report.summary_table({"4": [result]})
    assert "2.20 (0.50)" in report.cases_table([result])
    assert Result.from_plain(json.loads(json.dumps(result.plain()))) == result

    alike = case("backward", 4, torch=Entry(costing(2)), jax=Entry(costing(6)))
    assert runner.run(alike._replace(forward=forward)).score() == 2 / 4


def test_nothing_wrong_is_timed(device):
    x = np.arange(1.0, 9.0)
    case = Case(
        *("op", "forward", "float64", 8, False),
        *(lambda seed: lambda: x, lambda peer: Entry(lambda: -x), lambda: x),
    )
    runner = Runner(device, peers.load(["numpy"], device), 0)
    result = runner.run(case)
    assert list(result.timings) == ["opgen"]
    assert "NumPy is left out" in report.cases_table([result])
    with pytest.raises(WrongResult, match="differs"):
        runner.run(case._replace(reference=lambda: -x))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("cpu_set --sizes=64 --ops=elu --peers=numpy", "elu backward"),
        ("layouts --sizes=4K --ops swiglu", "channels-last"),
        ("float64 --sizes=64 --ops=elu --peers=numpy", "elu float64 forward"),
        pytest.param(
            "functions --sizes=4K --ops=erf,remainder,atan2 --peers=numpy,torch",
            "atan2 forward",
            marks=pytest.mark.peers,
        ),
        pytest.param("fused --sizes=4K --peers=torch", "chain backward", marks=pytest.mark.peers),
        pytest.param("autograd --sizes=4K --ops gelu", "opgen / PyTorch", marks=pytest.mark.peers),
        pytest.param(
            "model_ops --sizes=64K --ops=kv_cache_write --peers=torch,jax,onnxruntime --times",
            "kv_cache_write backward",
            marks=pytest.mark.peers,
        ),
        pytest.param(
            "growth --sizes=256K,1M --ops=kv_cache_write", "with out=", marks=pytest.mark.exhaustive
        ),
        pytest.param("memory --sizes=1M", "4.0 MiB", marks=pytest.mark.exhaustive),
        pytest.param("startup", "empty cache", marks=pytest.mark.exhaustive),
        pytest.param(
            "optimizer --small", "fused=True", marks=[pytest.mark.peers, pytest.mark.exhaustive]
        ),
        pytest.param("tensors", "torch.softmax", marks=[pytest.mark.exhaustive, pytest.mark.peers]),
        pytest.param(
            "accuracy --ops=gelu,sigmoid --points=100",
            "Gradient: JAX",
            marks=[pytest.mark.exhaustive, pytest.mark.peers],
        ),
        pytest.param("overhead", "Its pullback", marks=pytest.mark.exhaustive),
    ],
)
def test_each_table_runs(arguments, expected, tmp_path):
    if "torch" in arguments + expected or "optimizer" in arguments:
        pytest.importorskip("torch")
    path = tmp_path / "figures.json"
    text = python("-m", *f"benchmarks.{arguments}".split(), "--rounds=1", f"--json={path}")
    assert expected in text
    assert "left out" not in text
    assert json.loads(path.read_text())["machine"]
