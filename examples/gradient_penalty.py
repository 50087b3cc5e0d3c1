"""A gradient penalty through an activation of one's own: a double backward, as fused kernels."""

from typing import Any

import numpy as np

import opgen

snake = opgen.loads("""
name: snake
inputs: [x, frequency]
outputs: [y]
forward: y = x + sin(frequency * x) ** 2 / frequency
""")


def critic(x: Any, frequency: Any, weight: Any) -> Any:
    return (snake(x, frequency) * weight).sum(axis=-1)


def penalty(x: Any, frequency: Any, weight: Any) -> Any:
    """Holds the norm of each sample's gradient at 1, as WGAN-GP does."""
    slope = opgen.grad(critic)(x, frequency, weight)
    return ((np.sqrt((slope**2).sum(axis=-1)) - 1) ** 2).mean()


rng = np.random.default_rng(0)
x, frequency, weight = rng.normal(size=(512, 32)), rng.uniform(0.5, 2, 32), rng.normal(size=32)
value, descent = opgen.fuse(penalty), opgen.grad(penalty, (1, 2))

nudge = 1e-6 * rng.normal(size=32)
measured = (value(x, frequency + nudge, weight) - value(x, frequency - nudge, weight)) / 2
derived = descent(x, frequency, weight)[0] @ nudge
print(f"derivative over finite difference {derived / measured:.6f}")
print(opgen.show(descent, x, frequency, weight, target="cpu").splitlines()[0])

print(f"penalty before {value(x, frequency, weight):.4f}")
for _ in range(100):
    dfrequency, dweight = descent(x, frequency, weight)
    frequency, weight = frequency - 0.1 * dfrequency, weight - 0.1 * dweight
print(f"penalty after {value(x, frequency, weight):.4f}")
