name: mish
doc: x times the tanh of its softplus.
inputs: [x]
outputs: [y]
forward: |
  low = maximum(x, -1000)  # the result is 0 from there down, and -inf * 0 is not
  gate = tanh(log(1 + exp(x)))
  y = low * gate
backward: |
  dx = dy * (gate + minimum(low, 1000) * (1 - gate**2) * sigmoid(x))
