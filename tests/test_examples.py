import re
import subprocess
import sys
from pathlib import Path

from opgen.tools.listing import reference_page

ROOT = Path(__file__).resolve().parents[1]


def run(name):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name], text=True)


def figure(label, output):
    return float(re.search(rf"{label} ([\d.]+)", output)[1])


def test_the_back_ends_agree():
    output = run("backends.py")
    assert "DIFFERS" not in output and output.count("agrees") >= 12


def test_the_classifier_learns():
    assert figure("accuracy", run("classifier.py")) > 0.95


def test_the_gradient_penalty_falls():
    output = run("gradient_penalty.py")
    assert abs(figure("finite difference", output) - 1) < 1e-5
    assert figure("after", output) < figure("before", output) / 100


def test_the_reference_page_is_current():
    assert (ROOT / "docs" / "ops.md").read_text("utf-8") == reference_page(), "run `make generate`"


def test_the_readme_shows_the_real_opdef_and_its_real_cuda():
    readme = (ROOT / "README.md").read_text("utf-8")
    for language, path in (("yaml", "opdefs/elu.yaml"), ("cuda", "generated/cuda/elu.cu")):
        block = re.search(rf"```{language}\n(.*?)```", readme, re.S)[1]
        assert set(block.splitlines()[1:]) <= set((ROOT / path).read_text().splitlines())
