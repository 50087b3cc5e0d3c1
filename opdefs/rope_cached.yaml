name: rope_cached
doc: >
  `rope`, with each token's row of the tables cos and sin. `positions` broadcasts against x without
  its last axis and its `head_axis`: so x is (..., tokens, heads, width) by default, and (batch,
  heads, tokens, width) with `head_axis=1`. Where `positions` lacks only the last axis of x,
  `head_axis` is not used. A position outside the tables gives NaN. The tables get no gradient.
inputs:
  x: {}
  cos: {grad: false}
  sin: {grad: false}
  positions: {dtype: int}
outputs:
  y: {dtype: x}
attrs:
  interleaved: {type: bool, default: false}
  head_axis: {type: int, default: -2}
require:
  - ndim(cos) == 2 and ndim(sin) == 2, "the tables have one row for each position"
  - size(sin, 0) == size(cos, 0)
  - 2 * size(cos, -1) == size(x, -1) or size(cos, -1) == size(x, -1), "a row has one entry for each pair, or for each element"
  - ndim(x) >= 2 and ndim(positions) < ndim(x)
  - ndim(positions) == ndim(x) - 1 or (-ndim(x) <= head_axis < ndim(x) - 1 and head_axis != -1)
  - ndim(positions) == ndim(x) - 1 or size(x) == 0 or size(positions) * size(x, (head_axis, -1)) <= size(x), "each position has a token in x; if x has no axis of heads, give positions all its axes but the last"
samples:
  attrs: {head_axis: [-2]}
  shapes:
    - {x: [5, 3, 16], cos: [7, 8], sin: [7, 8], positions: [5]}
    - {x: [3, 70], cos: [9, 70], sin: [9, 70], positions: [3]}
forward: |
  row = expand_dims(positions, -1)
  heads = head_axis % ndim(x) - ndim(x)
  if ndim(row) < ndim(x) and ndim(row) >= -heads:
      row = expand_dims(row, heads)
  y = rope(x, gather(cos, row, 0), gather(sin, row, 0), interleaved)
