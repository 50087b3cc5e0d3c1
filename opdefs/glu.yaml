name: glu
doc: The first half of `axis`, gated by the sigmoid of the second.
inputs: [x]
outputs: [y]
attrs:
  axis: {type: axis, default: -1}
forward: |
  a, b = split(x, 2, axis)
  y = a * sigmoid(b)
