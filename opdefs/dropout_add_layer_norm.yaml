name: dropout_add_layer_norm
doc: >
  layer_norm(dropout(x) + residual). It stores no mask, so give the gradient the same seed.
inputs:
  x: {}
  residual: {}
  weight: {default: null, along: axis}
  bias: {default: null, along: axis}
outputs:
  y: {dtype: x}
attrs:
  p: {type: float, default: 0.5}
  training: {type: bool, default: true}
  eps: {type: float, default: 1e-5}
  axis: {type: axes, default: -1}
require:
  - 0 <= p <= 1
  - (weight is None and bias is None) or ndim(x) >= ndim(residual), "they lie along the axes of x"
forward: |
  keep = uniform() >= p
  total = (where(keep, x / (1 - p), 0) if training else x) + residual
  shifted = total - stop_gradient(mean(total, axis))
  rest = mean(shifted, axis)
  centred = shifted - rest
  # The same variance, in a form whose gradient takes one pass less over the row.
  spread = mean((shifted - stop_gradient(rest))**2, axis) - (rest - stop_gradient(rest))**2
  variance = surrogate(mean(centred**2, axis), spread) + eps
  rstd = rsqrt(variance)
  normal = centred * rstd
  scaled = normal if weight is None else normal * weight
  y = scaled if bias is None else scaled + bias
