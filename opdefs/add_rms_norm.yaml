name: add_rms_norm
doc: The rms_norm of x + residual, and that sum, for the next layer's residual.
inputs:
  x: {}
  residual: {}
  weight: {default: null, along: axis}
outputs:
  y: {dtype: x}
  total: {}
attrs:
  eps: {type: float, default: 1e-6}
  axis: {type: axes, default: -1}
require:
  - weight is None or ndim(x) >= ndim(residual), "the weight lies along the axes of x"
forward: |
  total = x + residual
  power = mean(total**2, axis) + eps
  scale = rsqrt(power)
  normal = total * scale
  y = normal if weight is None else normal * weight
