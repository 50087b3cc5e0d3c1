import re
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import opgen
from opgen import ops
from opgen.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's wheels need Linux")

X = np.ones((4, 8), np.float16)


@pytest.fixture(autouse=True)
def quick_compiler(monkeypatch):
    monkeypatch.setenv("OPGEN_CUDA_COMPILER", "nvrtc")


def command(*words):
    return CliRunner().invoke(main, ["show", *words])


@pytest.mark.parametrize(("words", "arch"), [([], "sm_90"), (["--arch", "sm_75"], "sm_75")])
def test_the_command(words, arch):
    head, _, ptx = command("elu", "--target", "ptx", *words).output.partition("\n\n")
    assert head == command("elu").output.partition("\n\n")[0]
    assert f"\n.target {arch}\n" in ptx and ".entry elu_forward_kernel(" in ptx
    assert opgen.show(ops.elu, target="ptx", arch=arch) == f"{head}\n\n{ptx}"


def test_each_kernel_of_a_call_is_there():
    x = np.ones((4, 1 << 17), np.float16)
    cuda, ptx = (opgen.show(lambda x: x / np.sum(x), x, target=each) for each in ("cuda", "ptx"))
    kernels = re.findall(r"__launch_bounds__\(\d+\) (\w+)", cuda)
    assert len(kernels) > 1 and re.findall(r"\.entry (\w+)", ptx) == kernels
    assert ptx.partition("\n\n")[0] == cuda.partition("\n\n")[0] and "cvt.f32.f16" in ptx


def test_a_call_with_no_launch():
    ptx = opgen.show(ops.relu, X[:0], target="ptx")
    assert "0 launches" in ptx and ".entry" not in ptx


@pytest.mark.parametrize(
    ("target", "arch", "message"),
    [
        ("ptx", "hopper", "arch must be a name such as sm_80 or sm_90, not 'hopper'"),
        ("ptx", "sm_90 -G", "arch must be a name"),
        ("ptx", "sm_91", "does not know the arch sm_91"),
        *((each, "sm_90", 'only the target "ptx" has an arch') for each in ("cuda", "cpu", "grad")),
    ],
)
def test_a_wrong_arch(target, arch, message):
    with pytest.raises(ValueError, match=message):
        opgen.show(ops.elu, X, target=target, arch=arch)
    done = command("elu", "--target", target, "--arch", arch)
    assert done.exit_code == 2 and message in done.output


def test_a_function_keeps_its_own_keyword_arch():
    def f(x, arch="plain"):
        return np.tanh(x) if arch == "wide" else x + 1

    op = opgen.loads(
        "inputs: [x]\noutputs: [y]\nattrs: {arch: {type: float}}\nforward: y = x * arch"
    )
    for each in (f, opgen.fuse(f), lambda x, **options: f(x, **options)):
        assert "np.tanh(x)" in opgen.show(each, X, target="numpy", arch="wide")
    assert "Argument<Real> arch;" in opgen.show(op, X, arch=2.0)
    assert ".target sm_80" in opgen.show(f, X, target="ptx", arch="sm_80")
    for each in (lambda x: x + 1, opgen.fuse(lambda x: x + 1), np.tanh):
        with pytest.raises(ValueError, match='only the target "ptx"'):
            opgen.show(each, X, arch="sm_90")
