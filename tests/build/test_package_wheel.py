"""The recipe of docs/shipping.md: a generated package as a wheel, and a warm cache beside it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECK = """
import myops
assert myops.__file__.startswith(sys.argv[1])
assert np.allclose(snake(x), 1 + np.sin(1) ** 2) and np.allclose(snake_grad(x, x), 1 + np.sin(2))
"""


def example(name):
    page = (ROOT / "docs" / "shipping.md").read_text("utf-8")
    return re.search(rf"```\w+\n(# {name}\n.*?)```", page, re.S)[1]


def python(*words, cwd, **settings):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | settings
    command = [sys.executable, *words]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.exhaustive
def test_the_wheel_runs_from_elsewhere_on_the_cache_that_its_source_filled(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    (project / "pyproject.toml").write_text(example("pyproject.toml"))
    (project / ".gitignore").write_text("myops/\n*.cpp\n")
    python("-m", "opgen", "new", "snake", cwd=project)
    python("-m", "opgen", "build", "-o", "myops", cwd=project)
    python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ".", cwd=project)
    (wheel,) = tmp_path.glob("myops-1.0-*-none-any.whl")
    assert {"myops/cpu/snake.cpp", "myops/cuda/snake.cu"} <= set(zipfile.ZipFile(wheel).namelist())

    warm = example("warm.py")
    python("-c", warm, cwd=project, OPGEN_CPU="native", OPGEN_CACHE_DIR=str(project / "kernels"))
    kernels = (project / "kernels").rename(tmp_path / "kernels")
    shutil.rmtree(project)
    python("-m", "pip", "install", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    script = f"import sys; sys.path.insert(0, sys.argv[1]); sys.modules['ziglang'] = None\n{warm}"
    bare = {"PATH": "", "CXX": "", "CC": "", "OPGEN_CPU": "native", "OPGEN_CACHE_DIR": str(kernels)}
    python("-W", "error::UserWarning", "-c", script + CHECK, site, cwd=tmp_path, **bare)
