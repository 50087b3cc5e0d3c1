name: silu_and_mul
doc: silu of the first half of the last axis, times the second half.
inputs: [x]
outputs: [y]
forward: |
  gate, up = split(x, 2, -1)
  y = silu(gate) * up
