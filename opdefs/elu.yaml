name: elu
doc: Exponential linear unit.
inputs: [x]
outputs: [y]
attrs:
  alpha: {type: float, default: 1.0}
forward: |
  y = where(x > 0, x, alpha * expm1(x))
backward: |
  dx = where(x > 0, dy, dy * alpha * exp(x))
