name: bias_gelu
doc: The exact gelu of x + bias.
inputs: [x, bias]
outputs:
  y: {dtype: x}
forward: |
  y = gelu(x + bias)
