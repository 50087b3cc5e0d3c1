"""`opgen check` and `opgen.check` as a user meets them."""

import importlib
import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import opgen
from opgen.cli import main
from opgen.tools.check import kernels, plot, run
from opgen.tools.check.subject import Subject

RIGHT = """\
inputs: [x]
outputs: [y]
forward: |
  wave = sin(x)
  y = 1.5 * wave
backward: |
  slope = 1.5 * cos(x)
  dx = dy * slope
"""
WRONG = RIGHT.replace("dy * slope", "-dy * slope")
QUICK = ["--backend", "numpy", "--dtype", "float32"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "opdefs").mkdir()
    (tmp_path / "opdefs/ripple.yaml").write_text(RIGHT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("checked_")]:
        del sys.modules[name]


def command(*arguments):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)


def built(project, file=None, old="", new=""):
    """The op from a generated package, one file of which may have been edited."""
    assert CliRunner().invoke(main, ["build", "-o", "checked_ops"]).exit_code == 0
    if file:
        path = project / "checked_ops" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    importlib.invalidate_caches()
    return importlib.import_module("checked_ops").ripple


def test_with_no_op_it_checks_the_folder_without_building(project):
    result = command(*QUICK)
    assert result.exit_code == 0
    for words in ("checking ripple", "worst ULP", "finite differences", "1 of 1 passed"):
        assert words in result.output
    assert [path.name for path in project.iterdir()] == ["opdefs"]


def test_a_failure_gives_the_input_both_values_and_the_line(project):
    (project / "opdefs/flipped.yaml").write_text(WRONG)
    result = command(*QUICK)
    assert result.exit_code == 1
    assert "x = 1.0" in result.output
    assert f"written backward: dx = {-1.5 * np.cos(1):.10f}"[:-1] in result.output
    assert f"derived gradient: dx = {1.5 * np.cos(1):.10f}"[:-1] in result.output
    assert "flipped.yaml:8: dx = -dy * slope" in result.output
    assert "1 of 2 passed" in result.output


def test_json_is_strict_and_its_worst_error_can_be_reproduced(project):
    result = command("ripple", "--json", *QUICK)
    (op,) = json.loads(result.stdout, parse_constant=pytest.fail)["ops"]
    (worst,) = [
        each["worst"]
        for each in op["results"]
        if (each["check"], each["direction"]) == ("numpy", "forward")
    ]
    x = np.float32(worst["inputs"]["x"])
    got = opgen.load("opdefs/ripple.yaml")(np.array([x]), backend="numpy")[0]
    error = abs(float(got) - 1.5 * np.sin(float(x))) / float(np.spacing(abs(got)))
    assert op["passed"]
    assert 0.5 < worst["ulps"] == pytest.approx(error)


def test_a_backward_that_overflows_passes_with_a_note(project):
    (project / "opdefs/masked.yaml").write_text(
        "inputs: [x]\noutputs: [y]\nforward: y = where(x > 0, x, expm1(x))\n"
        "backward: dx = dy * ((x > 0) + (x <= 0) * exp(x))\n"
    )
    result = command("masked", *QUICK)
    (row,) = [line for line in result.output.splitlines() if "NaN or inf" in line]
    assert result.exit_code == 0
    assert "note" in row
    assert "float32 dx is nan, not 1, at x = " in row
    assert "masked.yaml:4: dx = " in result.output
    (op,) = json.loads(command("masked", "--json", *QUICK).stdout)["ops"]
    (note,) = op["notes"]
    assert op["passed"]
    assert (note["got"], note["expected"]) == ("nan", note["inputs"]["dy"])
    assert note["inputs"]["x"] > np.log(np.finfo(np.float32).max)


def test_a_crash_on_one_op_fails_it_and_spares_the_others(project, monkeypatch):
    def compare(subject, *arguments, real=kernels.compare):
        if subject.name == "elu":
            raise RuntimeError("planted")
        return real(subject, *arguments)

    monkeypatch.setattr(kernels, "compare", compare)
    result = command("elu", "ripple", *QUICK)
    assert result.exit_code == 1
    assert "RuntimeError: planted" in result.output
    assert ["elu", "internal", "error", "FAILED"] in [
        line.split()[:4] for line in result.output.splitlines()
    ]
    assert "1 of 2 passed" in result.output


def test_reference(project):
    (project / "checked_refs.py").write_text(
        "import numpy as np\n"
        "def right(x): return 1.5 * np.sin(x)\n"
        "def wrong(x): return 1.5 * np.cos(x)\n"
    )
    assert command("ripple", "--reference", "checked_refs:right", *QUICK).exit_code == 0
    result = command("ripple", "--reference", "checked_refs.py:wrong", *QUICK)
    assert result.exit_code == 1
    assert "ripple.yaml:5: y = 1.5 * wave" in result.output


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["riple"], 1, "did you mean `ripple`?"),
        (["ripple", "--reference", "numpy"], 2, "module:function"),
        (["ripple", "--reference", "numpy:nothing"], 2, "cannot load"),
        (["ripple", "--reference", "numpy:pi"], 2, "not a function"),
        (["ripple", "elu", "--reference", "numpy:sin"], 2, "exactly one OP"),
        (["ripple", "--plot", "missing/a.png"], 2, "folder that exists"),
    ],
)
def test_bad_arguments(project, arguments, status, words):
    result = command(*arguments)
    assert result.exit_code == status
    assert words in result.output


def test_a_named_back_end_must_work(project, monkeypatch):
    def unavailable(request, device):
        raise opgen.BackendUnavailable("no compiler")

    monkeypatch.setattr("opgen.runtime.host.run", unavailable)
    assert "cpu" not in kernels.working_backends()
    result = command("--backend", "cpu")
    assert (result.exit_code, result.output) == (1, "Error: no compiler\n")


def test_plot(project):
    pytest.importorskip("matplotlib")
    assert command("--plot", "ripple.png", *QUICK).exit_code == 0
    assert (project / "ripple.png").read_bytes().startswith(b"\x89PNG")
    _, x, curves = plot.sweep(Subject("ripple"), ["numpy"], "float32")
    np.testing.assert_allclose(curves["value", "forward", "numpy"], 1.5 * np.sin(x), atol=1e-6)
    np.testing.assert_allclose(curves["value", "backward", "exact"], 1.5 * np.cos(x))


@pytest.mark.parametrize(
    ("file", "backend"),
    [("ripple.py", "numpy"), ("cpu/ripple.cpp", "cpu"), ("cuda/ripple.cu", "cuda-sim")],
)
def test_a_tampered_file_fails_on_its_own_back_end(project, file, backend):
    old, new = ("np.sin(x)", "np.sin(x) * 1.0001") if backend == "numpy" else ("1.5", "1.5001")
    subject = Subject(built(project, file, old, new))
    case = run.cases.branch_cases(subject)[0]
    report = run.run(subject, run.kernel_trials(subject, ["numpy", backend], [case]))
    assert {failure.check for failure in report.failures} == {backend}
    assert "ripple.yaml:5: y = 1.5 * wave" in report.message


def test_check_raises_assertion_error(project, monkeypatch):
    monkeypatch.setattr(kernels, "working_backends", lambda: ["numpy"])
    op = built(project)
    assert opgen.check(op, reference=lambda x: 1.5 * np.sin(x)) is None
    (project / "opdefs/ripple.yaml").unlink()
    with pytest.raises(AssertionError, match=r"ripple: y = 1\.5 \* wave"):
        opgen.check(op.grad, reference=np.sin)
    with pytest.raises(TypeError, match="takes an op"):
        opgen.check(np.sin)
