"""Ops on four devices. JAX must be told of them before it starts, so this is a script."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_support import WEIGHT, X, assert_same, normal, rms_norm

from opgen import ops


def loss_of(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


def on_shards(f, **options):
    def total(x, w):
        return jax.lax.psum(loss_of(f)(x, w), "d")

    return jax.shard_map(total, in_specs=(P("d"), P()), out_specs=P(), **options)


def check(kind):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))
    expected = jax.grad(loss_of(rms_norm), (0, 1))(X, WEIGHT)
    curvature = jax.hessian(loss_of(rms_norm), 1)(X, WEIGHT)
    tall = normal(4 * 4096, 8)  # so that each shard's gradient has a temporary
    of_tall = jax.grad(loss_of(rms_norm), 1)(tall, WEIGHT)
    keys = jax.vmap(jax.random.key)(jnp.arange(4))
    masks = np.stack([ops.dropout(X[at], seed=at, backend="numpy")[1] for at in range(4)])
    rows, columns = (jax.device_put(X, NamedSharding(mesh, s)) for s in (P("d"), P(None, "d")))
    with jax.set_mesh(mesh):
        for x in (rows, columns):
            assert_same(ops.rms_norm(x, WEIGHT), rms_norm(X, WEIGHT))
            assert jax.typeof(ops.rms_norm(x, WEIGHT)) == jax.typeof(x)
            assert_same(jax.jit(jax.grad(loss_of(ops.rms_norm), (0, 1)))(x, WEIGHT), expected)
        for f in (
            loss_of(jax.vmap(ops.rms_norm, (0, None))),
            on_shards(ops.rms_norm),
            on_shards(jax.checkpoint(jax.vmap(ops.rms_norm, (0, None)))),
            on_shards(ops.rms_norm, check_vma=False),
        ):
            assert_same(jax.jit(jax.grad(f, (0, 1)))(rows, WEIGHT), expected)
        assert_same(jax.jit(jax.hessian(on_shards(ops.rms_norm), 1))(rows, WEIGHT), curvature)
        found = jax.jit(jax.grad(on_shards(ops.rms_norm), 1))(jax.device_put(tall, P("d")), WEIGHT)
        assert_same(found, of_tall, 1e-4)

        def drop(x, key):
            return ops.dropout(x, seed=key)[1]

        def drop_shard(x):
            return drop(x, jax.random.key(jax.lax.axis_index("d")))

        assert_same(jax.jit(jax.vmap(drop))(rows, jax.device_put(keys, P("d"))), masks)
        assert_same(jax.shard_map(drop_shard, in_specs=P("d"), out_specs=P("d"))(rows), masks)


jax.config.update("jax_num_cpu_devices", 4)
for kind in (AxisType.Auto, AxisType.Explicit):
    check(kind)
    print(kind.name)
