name: log_sigmoid
doc: The logarithm of the sigmoid.
inputs: [x]
outputs: [y]
forward: |
  y = log(sigmoid(x))
