name: causal_conv1d
doc: >
  Convolves each channel of x, of shape (batch, channels, time), with its own row of `weight`, of
  shape (channels, width). The last tap meets the present step, and steps before the first are 0.
  The activations `silu` and `swish` are the same.
inputs:
  x: {}
  weight: {}
  bias: {default: null, along: -2}
outputs:
  y: {dtype: x}
attrs:
  activation: {type: enum, choices: [silu, swish], default: null}
require:
  - ndim(x) >= 2, "the last two axes of x are the channels and time"
  - ndim(weight) == 2, "weight has the shape (channels, width)"
  - size(weight, 0) == size(x, -2), "weight has one row for each channel"
samples:
  shapes:
    - {x: [2, 3, 37], weight: [3, 4], bias: [3]}
    - {x: [5, 2], weight: [5, 3], bias: [5]}
forward: |
  lag = expand_dims(size(weight, -1) - 1 - index(weight, -1), -1)
  window = shift(expand_dims(x, -2), lag, -1)
  total = sum(window * expand_dims(weight, -1), -2, keepdims=False)
  biased = total if bias is None else total + bias
  y = biased if activation is None else silu(biased)
