name: dropout_nd
doc: Dropout whose mask varies along `axis` only, or along every axis for None. The mask is uint8.
inputs: [x]
outputs:
  y: {}
  mask: {dtype: uint8}
attrs:
  p: {type: float, default: 0.5}
  axis: {type: axes, default: null}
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
  u = uniform(axes=axis)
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
