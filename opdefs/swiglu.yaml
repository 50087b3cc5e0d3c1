name: swiglu
doc: A linear unit gated by silu.
inputs: [gate, up]
outputs: [y]
forward: |
  y = silu(gate) * up
