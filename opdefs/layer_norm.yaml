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
  centred = shifted - stop_gradient(rest)
  # `drift` is 0. It carries the second mean's gradient, whose sums then share the variance's pass.
  drift = rest - stop_gradient(rest)
  spread = mean(centred**2, axis)
  variance = surrogate(spread, spread - drift**2) + eps
  rstd = rsqrt(variance)
  normal = surrogate(centred * rstd, centred * rstd - drift * rstd)
  scaled = normal if weight is None else normal * weight
  y = scaled if bias is None else scaled + bias
