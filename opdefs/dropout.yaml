name: dropout
doc: >
  Zeroes each element with probability p. `upscale_in_train` divides the rest by 1 - p in training;
  the other mode, under either name, multiplies by 1 - p out of training.
inputs: [x]
outputs: [y, mask]
attrs:
  p: {type: float, default: 0.5}
  training: {type: bool, default: true}
  mode:
    type: enum
    choices: [upscale_in_train, downscale_in_infer, downgrade_in_infer]
    default: upscale_in_train
  keep_prob: {type: float, sets: p = 1 - keep_prob}
require:
  - 0 <= p <= 1
saves: [mask]
forward: |
  u = uniform()
  upscale = mode == "upscale_in_train"
  if training:
      mask = u >= p
      y = where(mask, x / (1 - p) if upscale else x, 0)
  else:
      mask = broadcast_like(True, u)
      y = x if upscale else x * (1 - p)
backward: |
  if training:
      dx = where(mask, dy / (1 - p) if upscale else dy, 0)
  else:
      dx = dy if upscale else dy * (1 - p)
