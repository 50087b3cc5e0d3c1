name: softshrink
doc: Moves x towards 0 by `lambd`.
inputs: [x]
outputs: [y]
attrs:
  lambd: {type: float, default: 0.5}
require:
  - lambd >= 0
forward: |
  y = where(abs(x) <= lambd, 0, x - copysign(lambd, x))
