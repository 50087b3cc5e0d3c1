name: tanh
doc: Hyperbolic tangent.
inputs: [x]
outputs: [y]
forward: |
  y = tanh(x)
