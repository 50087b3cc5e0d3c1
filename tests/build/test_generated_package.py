"""What a generated package offers, and that its code is what runs."""

import importlib
import inspect
import os
import pickle
import pydoc
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import opgen
from opgen import ops

SCALE = "inputs: [x]\noutputs: [y]\nforward: y = 123.25 * x\n"
X = np.float32([-1, 2])


def python(code, cwd, stdin=b""):
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=cwd, input=stdin, capture_output=True, env=os.environ)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().strip()


def test_generated_functions_are_real_typed_and_documented():
    assert inspect.isfunction(ops.elu) and ops.elu.grad is ops.elu_grad
    assert list(inspect.signature(ops.elu_grad).parameters) == [
        "x",
        "dy",
        "alpha",
        "out",
        "backend",
    ]
    assert not hasattr(ops, "adamw_grad")
    for function in (ops.dropout, opgen.load(opgen.resources.OPDEFS / "dropout.yaml")):
        assert "Zeroes each element" in pydoc.render_doc(function)
        assert "p: 'float' = 0.5, training: 'bool' = True" in str(inspect.signature(function))
        assert typing.get_type_hints(inspect.unwrap(function))["keep_prob"] == float | None


@pytest.mark.parametrize(
    "first", ["from P.f import f, f_grad", "import P.f", "from P import f_grad"]
)
def test_both_import_forms_work_in_any_order_and_pickle(build_package, first):
    name = build_package({"f": SCALE}).__name__
    names = {}
    code = f"{first}\nfrom P import f, f_grad\nfrom P.f import f as again"
    exec(code.replace("P", name), names)
    assert names["f"] is names["again"] and names["f"].grad is names["f_grad"]
    for function in (names["f"], names["f_grad"]):
        assert pickle.loads(pickle.dumps(function)) is function


def test_ops_may_be_named_like_the_packages_own_parts(backend, build_package):
    names = ["cpu", "cuda", "link", "opgen", "Any", "annotations"]
    package = build_package(dict.fromkeys(names, SCALE))
    for name in names[:2] if backend != "numpy" else names:
        assert getattr(package, name)(X, backend=backend).tolist() == [-123.25, 246.5]


def test_ops_unpickle_in_a_process_that_has_no_opdefs(tmp_path):
    (tmp_path / "inner.yaml").write_text(SCALE)
    (tmp_path / "outer.yaml").write_text(SCALE.replace("123.25 * x", "relu6(x) + inner(x)"))
    loaded = opgen.load(tmp_path / "outer.yaml")
    data = pickle.dumps([loaded, loaded.grad, ops.relu_grad])
    shutil.rmtree(tmp_path)
    code = """import pickle, sys
f, g, h = pickle.load(sys.stdin.buffer)
print(f(2.0, backend="numpy"), g(2.0, 1.0, backend="numpy"), h(2.0, 3.0, backend="numpy"))"""
    assert python(code, tmp_path.parent, data) == "248.5 124.25 3.0"


def test_the_generated_file_is_what_runs(backend, build_package):
    package = build_package({"f": SCALE})
    name = {"numpy": "f.py", "cpu": "cpu/f.cpp"}.get(backend, "cuda/f.cu")
    path = Path(package.__file__).parent / name
    # Not the opdef that a module carries, which is in quotes.
    path.write_text(re.sub(r'(?<!"y = )123\.25', "500.5", path.read_text()))
    assert package.f(X, backend=backend).tolist() == [-500.5, 1001]
    assert package.f_grad(X, X, backend=backend).tolist() == [-500.5, 1001]


@pytest.fixture
def old_package(tmp_path, monkeypatch):
    """A copy of a package as format 1 had it, and a function that edits and imports it."""
    name = re.sub(r"\W", "_", f"old_{tmp_path.name}")
    shutil.copytree(Path(__file__).parent / "data" / "format_1", tmp_path / name)
    monkeypatch.syspath_prepend(tmp_path)

    def load(edit):
        for path in (tmp_path / name).rglob("scaled.*"):
            path.write_text(edit(path.read_text()))
        return importlib.import_module(name)

    return load


def outdate(text):
    """Other fingerprints, on code that would give wrong results if it ran."""
    text, count = re.subn(r"\b[0-9a-f]{12}\b", lambda match: match[0][::-1], text)
    assert count
    return re.sub(r'(?<!"y = )gain \* ', "gain + ", text)


@pytest.mark.parametrize("edit", [str, outdate])
def test_a_package_of_format_1_loads_and_is_regenerated_if_it_must_be(backend, old_package, edit):
    package = old_package(edit)
    assert package.scaled(X, backend=backend).tolist() == [2, 6]
    assert package.scaled_grad(X, X, loss=0.25, backend=backend).tolist() == [0, 8]
    assert np.array_equal(package.scaled.each([X, X], backend=backend), [[2, 6]] * 2)


def test_an_old_function_without_cuts_still_runs(backend, old_package):
    package = old_package(lambda text: re.sub(r'(?<!"y = )gain \* ', "gain * gain * ", text))
    assert package.scaled(X, backend=backend).tolist() == [4, 12]


@pytest.mark.parametrize("name", ["released_21558ea", "format_2", "format_3"])
def test_the_package_and_the_pickles_of_a_release_keep_their_results(name, backend, monkeypatch):
    folder = Path(__file__).parent / "data"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    package = importlib.import_module(name)
    stored = pickle.loads((folder / "released_21558ea" / "ops.pickle").read_bytes())
    x, dy = np.arange(16.0).reshape(2, 8), np.ones((2, 4))
    a, b = np.split(x, 2, -1)
    kept = np.array([[1, 0, 1, 1], [1, 0, 1, 0]]) / 0.75  # that release's mask for seed 5
    da = kept * b - np.mean(kept * b, -1, keepdims=True)
    centred = a - a.mean(-1, keepdims=True)
    for f, g in ((package.gated, package.gated_grad), (stored["loaded"], stored["loaded_grad"])):
        np.testing.assert_allclose(f(x, seed=5, backend=backend), kept * centred * b)
        found = g(x, dy, seed=5, backend=backend)
        np.testing.assert_allclose(found, np.hstack([da, kept * centred]), atol=1e-12)
    assert stored["built_in"] is ops.elu
    np.testing.assert_allclose(stored["fused"](X, backend=backend), [np.expm1(-1), 2], rtol=1e-6)
    np.testing.assert_allclose(stored["grad"](X, backend=backend), [np.exp(-1), 1], rtol=1e-6)
    np.testing.assert_allclose(
        stored["vmap"](np.zeros((2, 3)), backend=backend), np.full((3, 2), 0.5)
    )


def test_a_package_of_format_4_keeps_its_results(backend, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "data")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    recalled = importlib.import_module("format_4").recalled
    table = np.arange(4.0)[:, None] * [1, 3]
    assert recalled(table, [1, 6], backend=backend).tolist() == [[2], [5]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_package_of_format_5_keeps_its_results(backend, dtype, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "data")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    x = np.array([-4.0, 0.5, 3.0])
    found = importlib.import_module("format_5").swish(x.astype(dtype), 1.7, backend=backend)
    np.testing.assert_allclose(found, x / (1 + np.exp(-1.7 * x)), 4 * np.finfo(dtype).eps)


def test_a_package_of_format_6_keeps_its_results(backend, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "data")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    package, x = importlib.import_module("format_6"), np.float32([-3])
    np.testing.assert_allclose(package.smooth(x, backend=backend), -0.00768708618, 1e-6)
    np.testing.assert_allclose(package.smooth_grad(x, -x, backend=backend), -0.0705894415, 1e-6)


def test_a_package_of_a_later_format_says_what_to_do(old_package):
    package = old_package(lambda text: text.replace("format=1,", "format=999,"))
    with pytest.raises(ImportError, match="newer opgen"):
        _ = package.scaled


def test_a_warm_call_imports_neither_jinja_nor_yaml(backend, tmp_path):
    code = f"""import sys, numpy
from opgen import ops
x = numpy.ones(3, "float32")
ops.selu_grad(x, ops.selu(x, backend={backend!r}), backend={backend!r})
print(sorted({{"jinja2", "yaml"}} & sys.modules.keys()))"""
    x = np.ones(3, np.float32)
    ops.selu_grad(x, ops.selu(x, backend=backend), backend=backend)  # fills the cache
    assert python(code, tmp_path) == "[]"


def test_help_shows_the_signature_of_a_loaded_op():
    op = opgen.loads("name: twice\ninputs: [x]\noutputs: [y]\nforward: y = 2 * x")
    assert "twice(x:" in pydoc.plain(pydoc.render_doc(op))
    assert "twice_grad(x:" in pydoc.plain(pydoc.render_doc(op.grad))
