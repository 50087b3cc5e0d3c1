name: prelu
doc: ReLU with a learnt slope below zero, one for all or one for each channel of axis 1.
inputs:
  x: {}
  weight: {along: 1}
outputs:
  y: {dtype: x}
forward: |
  low = surrogate(where((weight == 0) & (x == -inf), 0, x), x)  # -inf * 0 is not 0
  y = where(x > 0, x, weight * low)
