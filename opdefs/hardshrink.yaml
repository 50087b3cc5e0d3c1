name: hardshrink
doc: Zeroes what lies within `lambd` of 0.
inputs: [x]
outputs: [y]
attrs:
  lambd: {type: float, default: 0.5}
forward: |
  y = where(abs(x) <= lambd, 0, x)
