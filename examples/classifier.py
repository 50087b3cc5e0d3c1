"""Trains a small classifier in NumPy. NumPy does the matrix products, and opgen all the rest."""

from typing import Any

import numpy as np

import opgen
from opgen import ops

CLASSES, WIDTH, STEPS = 3, 64, 300

rng = np.random.default_rng(0)
opgen.manual_seed(0)


def spirals(count: int) -> tuple[Any, Any]:
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, count)
    angle = 4 * radius + 2 * np.pi * labels / CLASSES + rng.normal(0, 0.15, count)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return points.astype(np.float32), labels


def hidden(z: Any, bias: Any, gain: Any, training: bool = True) -> Any:
    """One kernel forward; one kernel and the final sums backward."""
    return ops.layer_norm(ops.dropout(ops.gelu(z + bias), 0.05, training)[0], gain)


w1, bias = rng.normal(0, 3, (2, WIDTH)).astype(np.float32), rng.normal(0, 1, WIDTH).astype("f")
gain, w2 = np.ones(WIDTH, np.float32), np.zeros((WIDTH, CLASSES), np.float32)
state = [(each, np.zeros_like(each), np.zeros_like(each)) for each in (w1, bias, gain, w2)]

for step in range(1, STEPS + 1):
    x, labels = spirals(256)
    h, pullback = opgen.vjp(hidden, x @ w1, bias, gain)
    logits = h @ w2
    dlogits = ops.cross_entropy_grad(logits, labels, None, 1.0)
    dz, dbias, dgain = pullback(dlogits @ w2.T)
    for held, gradient in zip(state, (x.T @ dz, dbias, dgain, h.T @ dlogits)):
        ops.adamw(held[0], gradient, *held[1:], step, lr=0.02, out=held)
    if step == 1 or step % 100 == 0:
        print(f"step {step:>3}: loss {ops.cross_entropy(logits, labels):.3f}")

x, labels = spirals(2000)
predicted = (hidden(x @ w1, bias, gain, training=False) @ w2).argmax(axis=1)
print(f"accuracy {np.mean(predicted == labels):.3f}")
