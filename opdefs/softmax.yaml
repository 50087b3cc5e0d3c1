name: softmax
doc: exp(x), scaled to sum to 1 along `axis`.
inputs: [x]
outputs: [y]
attrs:
  axis: {type: axes, default: -1}
forward: |
  e = exp(x - stop_gradient(max(x, axis)))
  scale = 1 / sum(e, axis)
  y = e * scale
