name: relu6
doc: ReLU, capped at 6.
inputs: [x]
outputs: [y]
forward: |
  y = hardtanh(x, 0, 6)
