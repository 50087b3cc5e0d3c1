name: celu
doc: Continuously differentiable exponential linear unit.
inputs: [x]
outputs: [y]
attrs:
  alpha: {type: float, default: 1.0}
require:
  - alpha != 0
forward: |
  y = where(x > 0, x, alpha * expm1(x / alpha))
