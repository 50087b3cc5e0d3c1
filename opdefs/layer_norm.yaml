name: layer_norm
doc: Gives x zero mean and unit variance along `axis`, then scales and shifts it.
inputs:
  x: {}
  weight: {default: null, along: axis}
  bias: {default: null, along: axis}
outputs:
  y: {dtype: x}
attrs:
  eps: {type: float, default: 1e-5}
  axis: {type: axes, default: -1}
forward: |
  # The first mean is rounded, which matters where the spread is small. The second takes that out.
  shifted = x - stop_gradient(mean(x, axis))
  rest = mean(shifted, axis)
  centred = shifted - rest
  # The same variance, in a form whose gradient takes one pass less over the row.
  spread = mean((shifted - stop_gradient(rest))**2, axis) - (rest - stop_gradient(rest))**2
  variance = surrogate(mean(centred**2, axis), spread) + eps
  rstd = rsqrt(variance)
  normal = centred * rstd
  scaled = normal if weight is None else normal * weight
  y = scaled if bias is None else scaled + bias
