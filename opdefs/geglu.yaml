name: geglu
doc: A linear unit gated by gelu.
inputs: [gate, up]
outputs: [y]
forward: |
  y = gelu(gate) * up
