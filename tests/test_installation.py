"""opgen as a user gets it: installed in a clean venv, and in processes that share a cache."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
CALL = """
import numpy as np
from opgen import ops
x = np.linspace(-3, 3, 100_000, dtype="f")
for backend in (None, "numpy"):
    assert np.allclose(ops.elu(x, backend=backend), np.where(x > 0, x, np.expm1(x)))
"""
FOUNDING = """
import sys
import numpy as np
import opgen
from generated import snake
from opgen import ops

assert "site-packages" in opgen.__file__
x = np.linspace(-3, 3, 240, dtype="f").reshape(2, 3, 2, 4, 5)
ones, wide = np.ones_like(x), x.astype(float)
for backend in sys.argv[1:] * 2:
    for op, y, slope in (
        (snake, wide + np.sin(wide) ** 2, 1 + np.sin(2 * wide)),
        (ops.elu, np.where(x > 0, x, np.expm1(wide)), np.where(x > 0, 1, np.exp(wide))),
        (ops.sigmoid, 1 / (1 + np.exp(-wide)), 0.25 / np.cosh(wide / 2) ** 2),
    ):
        found = op(x, backend=backend)
        dx = op.grad(found if op is ops.sigmoid else x, ones, backend=backend)
        assert np.allclose(found, y, atol=1e-6) and np.allclose(dx, slope, atol=1e-6)
    for op in (ops.dropout, ops.dropout3d):
        y, mask = op(x, 0.5, seed=2, backend=backend)
        assert np.array_equal(mask, op(x, 0.5, seed=2, backend="numpy")[1]) and 0 < mask.mean() < 1
        assert np.array_equal(y, 2 * x * mask)
        assert np.array_equal(op.grad(mask, ones, 0.5, backend=backend), 2 * ones * mask)
"""


def run(*command, cwd, **environment):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=clean | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """A git repository of what a release holds."""
    copy = tmp_path / "source"
    for name in ("opgen", "templates", "opdefs", "generated"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-m.",
        cwd=copy,
    )
    return copy


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_install_outside_the_checkout(how, source, tmp_path, monkeypatch):
    project, tools = tmp_path / "project", tmp_path / "venv" / "bin"
    project.mkdir()
    run(sys.executable, "-m", "venv", tools.parent, cwd=project)
    package = f"git+{source.as_uri()}"
    if how == "wheel":
        run(tools / "pip", "wheel", "--no-deps", "-w", tmp_path, source, cwd=project)
        (package,) = tmp_path.glob("opgen-*.whl")
        top = {name.split("/")[0] for name in zipfile.ZipFile(package).namelist()}
        assert {name for name in top if not name.endswith(".dist-info")} == {"opgen"}
        package = f"{package}[nvrtc]"
    run(tools / "pip", "install", package, cwd=project)
    shutil.rmtree(source)

    for command in ("new snake", "build", "build --check", "check snake --dtype float32"):
        run(tools / "opgen", *command.split(), cwd=project)
    assert "snake(x" in run(tools / "opgen", "list", cwd=project).stdout
    assert "__global__" in run(tools / "opgen", "show", "snake", cwd=project).stdout
    own = """
from generated import snake, snake_grad
for backend in ("numpy", "cpu", "cuda-sim"):
    assert np.allclose(snake(x, backend=backend), x + np.sin(x) ** 2, atol=1e-6)
    assert np.allclose(snake_grad(x, 1.0, backend=backend), 1 + np.sin(2 * x), atol=1e-6)
"""
    run(tools / "python", "-c", CALL + own, cwd=project)

    monkeypatch.syspath_prepend(ROOT / "tests" / "cuda")
    gpu = importlib.import_module("standin").environment()
    del gpu["PYTHONPATH"]
    (site,) = tools.parent.glob("lib/python*/site-packages")
    if how == "wheel":
        (nvrtc,) = site.glob("nvidia/*/lib/libnvrtc.so.*")
        gpu |= {"OPGEN_STANDIN_NVRTC": str(nvrtc)}
        ptx = run(tools / "opgen", "show", "snake", "--target=ptx", cwd=project).stdout
        assert ".entry snake" in ptx
        bare = gpu | {"CXX": "/no/c++", "CC": "/no/cc"}
        run(tools / "python", "-c", FOUNDING, "cuda", cwd=project, **bare)
    else:  # PyCUDA takes minutes to build, so this borrows the one that is here.
        borrowed = Path(pytest.importorskip("pycuda").__file__).parents[1]
        (site / "pycuda.pth").write_text(f"{borrowed}\n")
    run(tools / "python", "-c", FOUNDING, "cpu", "cuda", cwd=project, **gpu)
    doctor = run(tools / "opgen", "doctor", cwd=project, **gpu).stdout
    assert re.search(rf"cuda +works: Stand-in.*; {'NVRTC' if how == 'wheel' else 'PyCUDA'}", doctor)


@pytest.mark.slow
def test_eight_processes_on_one_cold_cache_and_then_a_truncated_one(tmp_path):
    environment = os.environ | {"OPGEN_CACHE_DIR": str(tmp_path), "OPGEN_BACKEND": "cpu"}
    workers = [subprocess.Popen([sys.executable, "-c", CALL], env=environment) for _ in range(8)]
    assert [worker.wait() for worker in workers] == [0] * 8
    libraries = list(tmp_path.rglob("*.so"))
    assert libraries
    for path in libraries:
        path.write_bytes(path.read_bytes()[:1000])
    run(sys.executable, "-c", CALL, cwd=ROOT, **environment)


def test_a_cache_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    cache = str(tmp_path / "file" / "cache")
    run(sys.executable, "-c", CALL, cwd=ROOT, OPGEN_CACHE_DIR=cache, OPGEN_BACKEND="cpu")


def test_with_no_compiler_the_default_warns_once_and_a_named_back_end_refuses(tmp_path):
    script = f"""{CALL}
import opgen
ops.relu(x)
for backend in ("cpu", "cuda-sim"):
    try:
        ops.elu(x, backend=backend)
    except opgen.BackendUnavailable as problem:
        print(problem)
"""
    missing = {
        "CC": "/no/cc",
        "CXX": "/no/c++",
        "OPGEN_BACKEND": "",
        "OPGEN_CACHE_DIR": str(tmp_path),
    }
    done = run(sys.executable, "-W", "always", "-c", script, cwd=ROOT, **missing)
    assert done.stderr.count("UserWarning") == 1 and done.stdout.count("/no/c++") == 2


def test_the_pool_survives_a_fork_and_children_draw_their_own_masks():
    script = f"""{CALL}
import importlib
import os
import re
for _ in range(2):
    if os.fork() == 0:
        os.write(1, b"%d\\n" % hash(tuple(ops.dropout(x)[1].tolist())))
        os._exit(0)
    os.wait()
"""
    masks = run(sys.executable, "-c", script, cwd=ROOT, OPGEN_NUM_THREADS="2").stdout.split()
    assert len(set(masks)) == 2


def test_importing_opgen_loads_no_other_array_library():
    others = {"torch", "dask", "cupy", "pycuda", "jax"}
    script = f"{CALL}\nimport sys\nassert not {others} & set(sys.modules)"
    run(sys.executable, "-c", script, cwd=ROOT)
