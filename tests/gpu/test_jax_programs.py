"""Ops inside JAX's programs on a real GPU, against plain JAX."""

import numpy as np
import pytest
from gpu_libraries import among
from gpu_references import assert_close, normal

from opgen import ops

pytestmark = [pytest.mark.gpu, among(["jax"])]

X, WEIGHT = normal((600, 260)), normal(260, seed=1)


def test_nested_transformations(library):
    jax = library.module

    def plain(x, weight):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight

    def gradients(f, x, weight):
        def loss(x, weight):
            layer = jax.checkpoint(jax.vmap(f, (0, None)))
            return jax.numpy.sin(jax.lax.scan(lambda h, _: (layer(h, weight), None), x, None, 2)[0])

        return jax.jit(jax.grad(lambda *given: loss(*given).sum(), (0, 1)))(x, weight)

    given = [library.put(each.astype(np.float64)) for each in (X, WEIGHT)]
    for found, expected in zip(gradients(ops.rms_norm, *given), gradients(plain, *given)):
        np.testing.assert_allclose(library.get(found), expected, rtol=1e-9, atol=1e-9)


def test_traced_keys_and_attributes(library):
    jax = library.module
    drop = jax.jit(lambda x, p, key: ops.dropout(x, p, seed=key))
    for p, seed in ((0.5, 1), (0.25, 2)):
        y, mask = map(library.get, drop(library.put(X), p, jax.random.key(seed)))
        np.testing.assert_array_equal(mask, ops.dropout(X, p, seed=seed, backend="numpy")[1])
        assert_close(y, mask * X / (1 - p))


def test_a_donated_cache_is_written_in_place(library):
    write = library.module.jit(ops.kv_cache_write, donate_argnums=0)
    expected = X.copy()
    expected[[5, 2]] = X[:2]
    found = write(library.put(X), library.put([5, 2]), library.put(X[:2]))
    np.testing.assert_array_equal(library.get(found), expected)
