name: drop_path
doc: >
  Stochastic depth, which zeroes whole samples of axis 0, each with probability p. It stores no
  mask, so give the gradient the same seed.
inputs: [x]
outputs: [y]
attrs:
  p: {type: float, default: 0.5}
  training: {type: bool, default: true}
require:
  - 0 <= p <= 1
forward: |
  keep = uniform(axes=0) >= p
  y = where(keep, x / (1 - p), 0) if training else x
