name: rope
doc: >
  Rotary position embedding of the last axis. It pairs the two halves, or neighbours if
  `interleaved`. The last axis of cos and sin has one entry for each pair, or one for each element.
inputs: [x, cos, sin]
outputs:
  y: {dtype: x}
attrs:
  interleaved: {type: bool, default: false}
require:
  - size(cos, -1) <= size(x, -1) or size(cos, -1) == 1
  - size(sin, -1) == size(cos, -1)
samples:
  shapes:
    - {x: [2, 5, 16], cos: [5, 8], sin: [5, 8]}
    - {x: [3, 70], cos: [3, 70], sin: [3, 70]}
forward: |
  x1, x2 = split(x, 2, -1, interleaved)
  if size(cos, -1) == size(x, -1):
      cos1, cos2 = split(cos, 2, -1, interleaved)
      sin1, sin2 = split(sin, 2, -1, interleaved)
  else:
      cos1, cos2, sin1, sin2 = cos, cos, sin, sin
  y = concat([x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2], -1, interleaved)
