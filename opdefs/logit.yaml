name: logit
doc: The inverse of the sigmoid. With `eps`, x is first clamped to [eps, 1 - eps].
inputs: [x]
outputs: [y]
attrs:
  eps: {type: float, default: null}
samples:
  ranges: {x: [0, 1]}
  attrs: {eps: [null, 0.1]}
forward: |
  q = x if eps is None else clip(x, eps, 1 - eps)
  y = where(q < 0.25, log(q / (1 - q)), log1p((2 * q - 1) / (1 - q)))
backward: |
  spread = x * (1 - x)
  if eps is None:
      dx = dy / where(spread < 0, nan, spread)
  else:
      dx = where((x < q) | (x > q), 0, dy / spread)
