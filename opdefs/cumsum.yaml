name: cumsum
doc: The running sum along `axis`, from its end if `reverse`. Integers are summed as float64.
inputs: [x]
outputs: [y]
attrs:
  axis: {type: axis, default: -1}
  reverse: {type: bool, default: false}
forward: |
  y = recur(1, x, axis, reverse)
