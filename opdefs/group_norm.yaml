name: group_norm
doc: >
  Cuts the channels, on axis 1, into `num_groups` groups, and gives each group of each sample zero
  mean and unit variance. Then it scales and shifts each channel. Give `num_groups` by keyword.
inputs:
  x: {}
  weight: {default: null, along: 1}
  bias: {default: null, along: 1}
outputs:
  y: {dtype: x}
attrs:
  num_groups: {type: int}
  eps: {type: float, default: 1e-5}
require:
  - ndim(x) >= 2, "the channels are axis 1"
  - num_groups >= 1
  - size(x, 1) % num_groups == 0, "the groups have equally many channels"
samples:
  attrs: {num_groups: [2, 1]}
  shapes:
    - {x: [2, 6, 19], weight: [6], bias: [6]}
    - {x: [2, 4, 3, 5], weight: [4], bias: [4]}
forward: |
  groups = unflatten(x, 1, (num_groups, -1))
  within = range(2, ndim(groups))
  # The statistics are those of layer_norm, whose result would be rounded before it is scaled.
  shifted = groups - stop_gradient(mean(groups, within))
  rest = mean(shifted, within)
  centred = shifted - stop_gradient(rest)
  drift = rest - stop_gradient(rest)
  spread = mean(centred**2, within)
  variance = surrogate(spread, spread - drift**2) + eps
  rstd = rsqrt(variance)
  normal = flatten(surrogate(centred * rstd, centred * rstd - drift * rstd), 1)
  scaled = normal if weight is None else normal * weight
  y = scaled if bias is None else scaled + bias
