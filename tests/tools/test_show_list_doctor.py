import numpy as np
import pytest
from click.testing import CliRunner

import opgen
from opgen import ops
from opgen.cli import main


def command(*words):
    return CliRunner().invoke(main, words)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("cuda", ["y = where(x > Real(0), x, alpha * expm1(x));", "elu_backward", "__global__"]),
        ("cpu", ["y = where(x > Real(0), x, alpha * expm1(x));", "elu_forward_kernel"]),
        ("numpy", ["y = np.where(x > 0, x, alpha * np.expm1(x))"]),
        ("grad", ["dx = where(x > 0, dy, dy * alpha * exp(x))"]),
    ],
)
def test_show(target, expected):
    output = command("show", "elu", "--target", target).output
    assert all(line in output for line in expected) and '#include "' not in output


def test_show_finds_an_op_by_path_then_in_opdefs_then_built_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "opdefs").mkdir()
    (tmp_path / "opdefs" / "relu.yml").write_text("inputs: [x]\noutputs: [y]\nforward: y = 7 * x")
    for name in ("relu", "opdefs/relu.yml"):
        assert command("show", name, "--target", "grad").output == "dx = dy * 7\n"
    assert command("show", "cross_entropy").exit_code == 0
    missing = command("show", "rellu")
    assert missing.exit_code == 1 and "did you mean `relu`" in missing.output
    listed = command("list").output
    assert (
        listed.index("relu(x) -> y") < listed.index("Built-in") < listed.index("dropout3d(x, p=0.5")
    )


def test_show_follows_the_arguments():
    x = np.ones((4, 8), np.float16)
    assert "const __half* x;" in opgen.show(ops.elu, x, alpha=2.0)
    assert "gather<" in opgen.show(ops.elu, x[:, ::2], target="cpu").rpartition("struct Params")[2]
    assert "np.tanh(x)" in opgen.show(lambda x: np.tanh(x) + 3, x, target="numpy")
    with pytest.raises(ValueError, match="target"):
        opgen.show(ops.elu, target="metal")


def test_doctor_reports_on_every_back_end():
    lines = {line.split()[0]: line for line in command("doctor").output.splitlines() if line}
    assert all("works" in lines[name] for name in ("numpy", "cpu", "cuda-sim"))
    assert "works" in lines["cuda"] or "unavailable" in lines["cuda"]
