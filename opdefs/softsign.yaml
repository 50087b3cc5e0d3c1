name: softsign
doc: x / (1 + |x|).
inputs: [x]
outputs: [y]
forward: |
  y = where(isinf(x), sign(x), x / (1 + abs(x)))
backward: |
  dx = dy * (1 + abs(x)) ** -2
