"""JAX in processes of its own: on meshes, on the stand-in driver, and with stored programs."""

import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import opgen
from opgen import ops

jax = pytest.importorskip("jax", "0.10")
support = pytest.importorskip("jax_support")
X, run_python = support.X, support.run_python

pytestmark = pytest.mark.peers

HERE = Path(__file__).parent
ALLOWED = [jax.export.DisabledSafetyCheck.custom_call("opgen")]

LOAD = """
import pickle, sys
import jax, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load
from jax_support import X

exported, compiled = pickle.loads(open(sys.argv[1], "rb").read())
program = jax.export.deserialize(exported)
try:
    program.call(X, 2.0).block_until_ready()
    sys.exit("it ran with no handler")
except RuntimeError as problem:
    assert "opgen" in str(problem)

import opgen.jax

for run in (program.call, deserialize_and_load(*compiled)):
    np.testing.assert_allclose(run(X, 3.0), np.sin(X) * 3, rtol=1e-5)
"""

CACHED = """
import sys
import jax, numpy as np, opgen
from jax_support import X

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
op = opgen.loads(f"inputs: [x]\\noutputs: [y]\\nforward: y = {sys.argv[2]}(x)")
np.testing.assert_allclose(jax.jit(op)(X), getattr(np, sys.argv[2])(X), rtol=1e-5)
"""

WITHOUT_COMPILER = """
import warnings
import jax, numpy as np
from jax_support import X
import opgen
from opgen import ops

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    np.testing.assert_allclose(jax.jit(ops.elu)(X), jax.nn.elu(X), rtol=1e-5)
print(*(each.message for each in caught))
"""

MISSING_KERNEL = """
op = opgen.loads('''
inputs: [x]
outputs: [y]
attrs: {a: {type: float}}
forward: y = 8765 * a * x * (uniform() < 2)
''')
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for a in (2.0, 3.0):
        traced = jax.jit(lambda x, a, key: op(x, a, seed=key))(X, a, jax.random.key(1))
        for y in (traced, op(jax.numpy.asarray(X), a)):
            np.testing.assert_allclose(y, 8765 * a * X, rtol=1e-6)
print(len(caught), *(each.message for each in caught))
try:
    jax.jit(lambda a: op(X, a, seed=0, backend="cpu"))(2.0).block_until_ready()
except (RuntimeError, ValueError) as problem:
    print("refused", problem)
"""


def test_meshes():
    assert run_python(HERE / "jax_meshes.py").split() == ["Auto", "Explicit"]


def test_the_cuda_handler_on_the_standin_driver():
    standin = HERE.parent / "cuda" / "standin.py"
    assert "done" in run_python(standin, sys.executable, HERE / "jax_on_standin.py")


def test_a_stored_program_runs_in_a_process_that_has_no_opdef(tmp_path):
    from jax.experimental.serialize_executable import serialize

    op = opgen.loads(
        "inputs: [x]\noutputs: [y]\nattrs: {a: {type: float}}\nforward: y = a * sin(x)"
    )
    export = jax.export.export(jax.jit(op), platforms=["cpu", "cuda"], disabled_checks=ALLOWED)
    stored = export(X, 1.0).serialize(), serialize(jax.jit(op).lower(X, 1.0).compile())
    (tmp_path / "programs").write_bytes(pickle.dumps(stored))
    run_python("-c", LOAD, tmp_path / "programs")


def test_a_custom_call_of_the_first_format_still_runs():
    import opgen.jax  # noqa: F401

    text = (HERE / "data" / "jax_call_1.txt").read_text().strip()
    call = jax.ffi.ffi_call("opgen", jax.ShapeDtypeStruct(X.shape, X.dtype))
    found = call(X, np.float32(3), call=text, numbers=np.int64(1))
    np.testing.assert_allclose(found, 3 * np.sin(X), rtol=1e-5)


def test_an_export_needs_fixed_sizes():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), "float32")
    with pytest.raises(TypeError, match="needs fixed sizes"):
        jax.export.export(jax.jit(ops.elu), disabled_checks=ALLOWED)(rows)


def test_the_persistent_cache_serves_only_the_same_formula(tmp_path):
    hits = ["cache_hits" in run_python("-c", CACHED, tmp_path, f) for f in ("sin", "sin", "cos")]
    assert hits == [False, True, False]


def test_with_no_compiler_a_warm_cache_serves_and_a_cold_one_leaves_numpy(tmp_path):
    np.testing.assert_allclose(jax.jit(ops.elu)(X), jax.nn.elu(X), rtol=1e-5)
    bare = os.environ | {"PATH": str(tmp_path), "CXX": "no-compiler"}
    printed = run_python("-c", WITHOUT_COMPILER + MISSING_KERNEL, environment=bare)
    assert re.match(r"(?s)\n1 opgen is using its slow .* calls of op .*refused.*lacks", printed)
    cold = bare | {"OPGEN_CACHE_DIR": str(tmp_path / "cache")}
    assert "slow `numpy` back end" in run_python("-c", WITHOUT_COMPILER, environment=cold)


def test_the_example_learns():
    output = run_python(support.ROOT / "examples" / "jax_classifier.py")
    assert float(re.search(r"accuracy ([\d.]+)", output)[1]) > 0.95


def test_the_examples_of_the_manual_run():
    page = (support.ROOT / "docs" / "jax.md").read_text("utf-8")
    run_python("-c", "\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
