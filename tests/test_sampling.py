"""OPGEN_TEST_SAMPLE=1 thins the exhaustive cases of sweeps, and nothing else."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

CASES = """
import pytest

many = pytest.mark.parametrize("n", range(300))

@many
@pytest.mark.sweep
def test_quick(n): ...

@many
@pytest.mark.exhaustive
def test_target(n): ...

@many
@pytest.mark.sweep
@pytest.mark.exhaustive
def test_broad(n): ...
"""


@pytest.mark.parametrize(("setting", "fewest", "most"), [("", 300, 300), ("1", 75, 125)])
def test_the_cases_that_are_collected(setting, fewest, most, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_cases.py").write_text(CASES, "utf-8")
    listing = subprocess.check_output(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", "--disable-warnings"],
        cwd=tmp_path,
        env=os.environ | {"OPGEN_TEST_SAMPLE": setting, "PYTEST_ADDOPTS": ""},
        text=True,
    )
    counts = Counter(line.partition("::")[2].partition("[")[0] for line in listing.splitlines())
    assert counts["test_quick"] == counts["test_target"] == 300
    assert fewest <= counts["test_broad"] <= most
