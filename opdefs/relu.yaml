name: relu
doc: Rectified linear unit.
inputs: [x]
outputs: [y]
forward: |
  y = where(x <= 0, 0, x)
