name: tanhshrink
doc: x - tanh(x), without the cancellation near 0.
inputs: [x]
outputs: [y]
forward: |
  # Lambert's continued fraction for tanh, cut off where float64 no longer sees it.
  z = x**2
  above = 11486475 + z * (810810 + z * (12870 + z * 44))
  below = 34459425 + z * (16216200 + z * (945945 + z * (13860 + z * 45)))
  near = x * z * (above / below)
  y = where(abs(x) < 1, near, x - tanh(x))
backward: |
  # This is tanh(x) ** 2, but squaring the function would double its error.
  slope = 1 - tanh(x) ** 2
  dx = dy * where(abs(x) < 1, (x - near) ** 2, 1 - slope)
