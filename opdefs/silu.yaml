name: silu
doc: Sigmoid linear unit, or swish.
inputs: [x]
outputs: [y]
forward: |
  low = maximum(x, -1000)  # the result is 0 from there down, and -inf * 0 is not
  y = low * sigmoid(x)
backward: |
  dx = dy * (sigmoid(x) + minimum(low, 1000) * (sigmoid(x) * sigmoid(-x)))
