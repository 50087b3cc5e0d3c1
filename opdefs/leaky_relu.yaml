name: leaky_relu
doc: ReLU with a slope below zero.
inputs: [x]
outputs: [y]
attrs:
  negative_slope: {type: float, default: 0.01}
forward: |
  low = maximum(x, -1) if negative_slope == 0 else x  # -inf * 0 is not 0
  y = where(x > 0, x, negative_slope * low)
