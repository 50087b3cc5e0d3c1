name: log_softmax
doc: The logarithm of the softmax.
inputs: [x]
outputs: [y]
attrs:
  axis: {type: axes, default: -1}
forward: |
  shifted = x - stop_gradient(max(x, axis))
  y = shifted - log(sum(exp(shifted), axis))
