name: sigmoid
doc: >
  The logistic function. Its gradient takes the output, so it is 0 once y has rounded to 1; the
  `sigmoid` function inside a formula differentiates from x and keeps that tail.
inputs: [x]
outputs: [y]
saves: [y]
forward: |
  y = sigmoid(x)
backward: |
  dx = dy * y * (1 - y)
