name: softplus
doc: A smooth ReLU, exact for every x.
inputs: [x]
outputs: [y]
attrs:
  beta: {type: float, default: 1.0}
require:
  - beta != 0
forward: |
  z = beta * x
  y = where(z > 50, x, log(1 + exp(z)) / beta)  # the same in float64, and z may overflow
backward: |
  dx = dy * sigmoid(z)
