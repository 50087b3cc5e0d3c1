name: prelu
doc: ReLU with a learnt slope below zero, one for all or one for each channel of axis 1.
inputs:
  x: {}
  weight: {along: 1}
outputs:
  y: {dtype: x}
forward: |
  y = where(x > 0, x, weight * x)
