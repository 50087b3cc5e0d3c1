"""Random compositions of ops and transforms, against the eager loop and finite differences."""

import numpy as np
import pytest

import opgen
from opgen import ops

STEPS = [
    lambda h, w: ops.gelu(h + w),
    lambda h, w: ops.silu(h) * w,
    lambda h, w: ops.sigmoid(h) - h,
    lambda h, w: ops.softplus(h * w, 2.0),
    lambda h, w: ops.softmax(h, 0) + h,
    lambda h, w: ops.log_softmax(h * w),
    lambda h, w: ops.layer_norm(h, w, w),
    lambda h, w: ops.rms_norm(h, axis=(0, 1)),
    lambda h, w: h - np.tanh(h * w).mean(0),
    lambda h, w: h * np.cos(h.sum(1))[:, None],
    lambda h, w: np.concatenate([ops.glu(h), ops.glu(h * w)], axis=-1),
    lambda h, w: ops.rope(h, np.cos(w), np.sin(w), True),
    lambda h, w: h + ops.mse_loss(h, w),
    lambda h, w: np.where(np.array([True, False] * 3), h, np.sin(h * w)),
    lambda h, w: ops.dropout(h, 0.3, seed=11)[0] + w,
]
SEEDS = [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in (2, 3))) for n in range(40)]


def slope(f, args, tangents, step=1e-6):
    ahead, behind = (f(*(a + s * t for a, t in zip(args, tangents))) for s in (step, -step))
    return (ahead - behind) / (2 * step)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_random_composition(seed, backend, monkeypatch):
    rng = np.random.default_rng(seed)
    steps = [STEPS[at] for at in rng.integers(len(STEPS), size=3)]

    def f(x, w):
        for step in steps:
            x = step(x, w)
        return x

    def loss(x, w):
        return np.sin(f(x, w)).sum()

    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    (x, tx, dy), (w, tw) = rng.standard_normal((3, 4, 6)), rng.standard_normal((2, 6))
    close = {"rtol": 2e-6, "atol": 2e-7}
    expected = slope(f, (x, w), (tx, tw))

    y, pushed = opgen.jvp(f, (x, w), (tx, tw), backend=backend)
    np.testing.assert_allclose(y, f(x, w), rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(pushed, expected, **close)
    dx, dw = opgen.vjp(f, x, w, backend=backend)[1](dy)
    np.testing.assert_allclose((dx * tx).sum() + (dw * tw).sum(), (expected * dy).sum(), **close)

    first = opgen.grad(loss, 1)
    second = opgen.grad(lambda x, w: first(x, w) * tw, 0, backend=backend)(x, w)
    np.testing.assert_allclose((second * tx).sum(), slope(first, (x, w), (tx, 0)) @ tw, **close)
    batch = np.stack([x, tx, dy], axis=1)
    per_sample = opgen.vmap(first, (1, None), randomness="same", backend=backend)(batch, w)
    np.testing.assert_allclose(per_sample, [first(each, w) for each in (x, tx, dy)], atol=1e-9)
