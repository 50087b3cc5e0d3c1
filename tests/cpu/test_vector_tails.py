"""The functions of tails.cuh on each kind of vector, against the benchmark's references."""

import pytest
import vector_harness as harness

from benchmarks import activations
from benchmarks.activations import Activation, percentile, ulps

GELU = Activation("gelu", {})
EXPRESSIONS = {
    "a * (Real(0.5) * scaled_twice_normal_cdf(a))": GELU,
    "scaled_gelu(a)": GELU,
    "a * scaled_gelu_sigmoid(a)": Activation("gelu", {"approximate": "tanh"}),
    "scaled_tanh_gelu(a)": Activation("gelu", {"approximate": "tanh"}),
    "a * scaled_tanh_softplus(a)": Activation("mish", {}),
    "a * scaled_sigmoid(a)": Activation("silu", {}),
    "scaled_softplus(literal<Real>(0.3) * twofold(a)) / Real(0.3)": Activation(
        "softplus", {"beta": 0.3}
    ),
}
SOURCE = '}\n#include "tails.h"\nnamespace opgen {\n' + "".join(
    harness.loop(f"run_{at}", f"Real({text})", "Scalar", ("Real", "Scalar"))
    for at, text in enumerate(EXPRESSIONS)
)
SOURCE += harness.loop("run_slope", "Real(scaled_gelu_slope(a))", "Scalar", ("Real", "Scalar"))


@pytest.mark.exhaustive  # tests/library/test_accuracy.py has the machine's own vectors
@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("target", [each for each in harness.RUNNABLE if each != "native"])
def test_on_other_vectors(target, bits):
    library = harness.library(SOURCE, target, bits)
    x = activations.sweep(4000 if bits == 32 else 200, library.real)
    for at, activation in enumerate(EXPRESSIONS.values()):
        found = library.map(f"run_{at}", library.real, x)
        assert percentile(ulps(found, activations.exact(activation, [x]).value)) <= 4, activation
    found, exact = library.map("run_slope", library.real, x), activations.exact(GELU, [x])
    assert percentile(ulps(found, exact.gradient, exact.terms)) <= 4
