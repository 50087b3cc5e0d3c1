name: leaky_relu
doc: ReLU with a slope below zero.
inputs: [x]
outputs: [y]
attrs:
  negative_slope: {type: float, default: 0.01}
forward: |
  low = surrogate(where((negative_slope == 0) & (x == -inf), 0, x), x)  # -inf * 0 is not 0
  y = where(x > 0, x, negative_slope * low)
