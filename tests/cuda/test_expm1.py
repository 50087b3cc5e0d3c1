"""The expm1 that a GPU runs. The simulator's kernels use the host's, so it is run here by name."""

import numpy as np
from small_kernels import kernel_text, run

from opgen import resources

HEADER = (resources.TEMPLATES / "cuda" / "opgen.cuh").read_text()
KERNEL = kernel_text("if (i < p.n) p.y[i] = opgen::short_expm1(p.x[i]);", helpers=HEADER)


def test_it_is_within_one_ulp_of_the_rounded_result():
    every = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    x = np.concatenate([every[~np.isnan(every)], np.linspace(-20, 90, 500_001, dtype="f")])
    with np.errstate(over="ignore"):
        expected = np.expm1(x.astype("d")).astype("f")
    assert np.abs(run(KERNEL, x).view(np.int32) - expected.view(np.int32)).max() <= 1


def test_zeros_subnormals_infinities_and_nan():
    x = np.float32([0, -0.0, 1e-45, -3e-45, np.inf, -np.inf, 88.73, np.nan])
    expected = np.float32([0, -0.0, 1e-45, -3e-45, np.inf, -1, np.inf])
    found = run(KERNEL, x)
    assert found[:-1].tobytes() == expected.tobytes() and np.isnan(found[-1])
