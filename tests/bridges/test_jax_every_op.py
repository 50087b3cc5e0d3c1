"""Each built-in op under JAX, against opgen's NumPy back end in float64."""

import numpy as np
import pytest

from opgen import ops, resources
from opgen.language import library
from opgen.tools.check import cases, values
from opgen.tools.check.subject import Subject

jax = pytest.importorskip("jax", "0.10")

pytestmark = [pytest.mark.peers, pytest.mark.exhaustive, pytest.mark.sweep]


def is_float(array):
    return jax.numpy.issubdtype(array.dtype, np.floating)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [path.stem for path in library.opdef_files(resources.OPDEFS)])
def test_results_and_gradients(name):
    subject = Subject(op := getattr(ops, name))
    (sample,) = values.draw(subject, cases.branch_cases(subject)[0], [values.Reach.ORDINARY])
    given = {key: each for key, each in sample.inputs.items() if each is not None}
    wide = {key: each.astype(float) if is_float(each) else each for key, each in given.items()}
    options = sample.attrs | ({"seed": sample.seed} if subject.graph("forward").seeds else {})
    results = subject.call("forward", wide | sample.attrs, "numpy", sample.seed)

    def run(inputs):
        return dict(zip(results, jax.tree.leaves(op(**(given | inputs), **options)), strict=True))

    def assert_close(found, expected):
        for key, each in found.items():
            exact = np.asarray(expected[key], np.float64)
            margin = 2e-5 * np.abs(exact).max()
            np.testing.assert_allclose(np.asarray(each, np.float64), exact, 0, margin, strict=True)

    assert_close(jax.jit(run)(given), results)
    if not subject.operation.differentiable:
        return
    gradients = subject.call("backward", sample.arguments | wide | results, "numpy", sample.seed)
    floats = {key: each for key, each in given.items() if gradients.get(f"d{key}") is not None}

    def total(inputs):
        found = run(inputs).items()
        return sum((y * sample.cotangents[f"d{key}"]).sum() for key, y in found if is_float(y))

    assert_close(jax.jit(jax.grad(total))(floats), {key: gradients[f"d{key}"] for key in floats})
    # Forward mode is derived and planned. For CUDA that compiles nothing.
    jax.jit(lambda x: jax.jvp(total, (x,), (x,))).trace(floats).lower(lowering_platforms=("cuda",))
