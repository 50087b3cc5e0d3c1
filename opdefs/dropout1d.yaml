name: dropout1d
doc: Zeroes whole channels of an (N, C, L) array, each with probability p.
inputs: [x]
outputs: [y, mask]
attrs:
  p: {type: float, default: 0.5}
  training: {type: bool, default: true}
  keep_prob: {type: float, sets: p = 1 - keep_prob}
require:
  - 0 <= p <= 1
  - ndim(x) == 3, "dropout2d takes 4 axes, dropout3d takes 5 axes, dropout_nd any"
saves: [mask]
forward: |
  u = uniform(axes=(0, 1))
  keep = cast(1 - p, x.dtype)  # NumPy rounds the divisor of x / 0.7 too
  mask = u >= p if training else broadcast_like(True, u)
  y = where(mask, x / keep, 0) if training else x
backward: |
  dx = where(mask, dy / keep, 0) if training else dy
