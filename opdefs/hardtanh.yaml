name: hardtanh
doc: Clamps x. The gradient is 0 at the bounds.
inputs: [x]
outputs: [y]
attrs:
  min_val: {type: float, default: -1.0}
  max_val: {type: float, default: 1.0}
require:
  - min_val <= max_val
forward: |
  y = where(x <= min_val, min_val, where(x >= max_val, max_val, x))
