name: leaky_relu
doc: ReLU with a slope below zero.
inputs: [x]
outputs: [y]
attrs:
  negative_slope: {type: float, default: 0.01}
forward: |
  y = where(x > 0, x, negative_slope * x)
