"""Trains a small classifier in JAX. JAX does the matrix products, and opgen all the rest."""

from typing import Any

import jax
import jax.numpy as jnp

import opgen
from opgen import ops

CLASSES, WIDTH, STEPS = 3, 64, 300


def spirals(key: Any, count: int) -> tuple[Any, Any]:
    first, second, third = jax.random.split(key, 3)
    labels = jax.random.randint(first, (count,), 0, CLASSES)
    radius = jax.random.uniform(second, (count,), minval=0.1)
    angle = 4 * radius + 2 * jnp.pi * labels / CLASSES + 0.15 * jax.random.normal(third, (count,))
    return radius[:, None] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1), labels


@opgen.fuse
def hidden(z: Any, bias: Any, gain: Any, key: Any, training: bool) -> Any:
    """One kernel. Its gradient draws the same mask again from the key."""
    return ops.layer_norm(ops.dropout(ops.gelu(z + bias), 0.05, training, seed=key)[0], gain)


def logits(params: list[Any], x: Any, key: Any, training: bool) -> Any:
    w1, bias, gain, w2 = params
    return hidden(x @ w1, bias, gain, key, training) @ w2


def loss(params: list[Any], key: Any) -> Any:
    data, dropout = jax.random.split(key)
    x, labels = spirals(data, 256)
    return ops.cross_entropy(logits(params, x, dropout, True), labels)


def train(state: Any, step: Any) -> tuple[Any, Any]:
    """The step and the learning rate are traced, so one program serves the whole schedule."""
    params, *moments = state
    value, gradients = jax.value_and_grad(loss)(params, jax.random.key(step))
    rate = 0.02 * (1 - step / (2 * STEPS))
    return ops.adamw.each(params, gradients, *moments, step, lr=rate), value


first, second, test = jax.random.split(jax.random.key(0), 3)
params = [3 * jax.random.normal(first, (2, WIDTH)), jax.random.normal(second, (WIDTH,))]
params += [jnp.ones(WIDTH), jnp.zeros((WIDTH, CLASSES))]
zeros = [jnp.zeros_like(each) for each in params]
(params, *_), losses = jax.lax.scan(train, (params, zeros, zeros), jnp.arange(1, STEPS + 1))
for step in (1, *range(100, STEPS + 1, 100)):
    print(f"step {step:>3}: loss {losses[step - 1]:.3f}")

x, labels = spirals(test, 2000)
print(f"accuracy {jnp.mean(logits(params, x, test, False).argmax(axis=1) == labels):.3f}")
