name: bias_dropout_add
doc: dropout(x + bias) + residual. It stores no mask, so give the gradient the same seed.
inputs: [x, bias, residual]
outputs:
  y: {dtype: x}
attrs:
  p: {type: float, default: 0.5}
  training: {type: bool, default: true}
require:
  - 0 <= p <= 1
forward: |
  h = x + bias
  keep = uniform() >= p
  y = (where(keep, h / (1 - p), 0) if training else h) + residual
