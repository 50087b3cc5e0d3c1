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
  centred = shifted - mean(shifted, axis)
  variance = mean(centred**2, axis) + eps
  rstd = rsqrt(variance)
  normal = centred * rstd
  scaled = normal if weight is None else normal * weight
  y = scaled if bias is None else scaled + bias
