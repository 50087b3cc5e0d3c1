name: logcumsumexp
doc: >
  log(cumsum(exp(x))) along `axis`, without overflow or underflow. An element that is masked with
  -inf adds nothing, and its gradient is 0.
inputs: [x]
outputs: [y]
attrs:
  axis: {type: axis, default: -1}
forward: |
  top = stop_gradient(cummax(x, axis))
  before = shift(top, 1, axis, fill=-inf)
  # `rest` is the sum so far without its largest term, in units of that term.
  ratio = stop_gradient(exp(where(x == before, 0, -abs(x - before))))  # inf - inf is not 0
  rescale = where(x > before, ratio, 1)
  rest = recur(rescale, ratio, axis)
  # The whole sum has the same slopes, and no kink where the largest term changes.
  total = recur(rescale, where(x == -inf, 0, exp(x - top)), axis)
  y = top + log1p(surrogate(rest, total))
