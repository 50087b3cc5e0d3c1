name: gated_recurrence
doc: >
  h[t] = gate[t] * h[t - 1] + x[t] along `axis`, from h[0] = x[0], or from the other end if
  `reverse`. The axis is counted on the shape to which gate and x broadcast.
inputs: [gate, x]
outputs: [h]
attrs:
  axis: {type: axis, default: -1}
  reverse: {type: bool, default: false}
samples:
  ranges: {gate: [-1, 1]}
forward: |
  h = recur(gate, x, axis, reverse)
