name: snake
doc: The activation x + sin(alpha * x)**2 / alpha, scaled, with an alpha for each channel.
inputs:
  x: {}
  alpha: {}
outputs: [y]
attrs:
  scale: {type: float, default: 1.0}
require:
  - scale >= 0
forward: |
  y = scale * (x + sin(alpha * x)**2 / alpha)
