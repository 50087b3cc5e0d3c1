name: hardswish
doc: x times its hardsigmoid.
inputs: [x]
outputs: [y]
forward: |
  y = where(x <= -3, 0, where(x >= 3, x, x * (x + 3) / 6))
backward: |
  dx = where(x <= -3, 0, where(x >= 3, dy, dy * (x + 1.5) / 3))
