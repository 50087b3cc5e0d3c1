name: hardsigmoid
doc: A piecewise linear sigmoid.
inputs: [x]
outputs: [y]
forward: |
  y = where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))
