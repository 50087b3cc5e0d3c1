name: rms_norm
doc: Divides x by its root mean square along `axis`, then scales it.
inputs:
  x: {}
  weight: {default: null, along: axis}
outputs:
  y: {dtype: x}
attrs:
  eps: {type: float, default: 1e-6}
  axis: {type: axes, default: -1}
forward: |
  power = mean(x**2, axis) + eps
  scale = rsqrt(power)
  normal = x * scale
  y = normal if weight is None else normal * weight
