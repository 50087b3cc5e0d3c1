name: selu
doc: Scaled exponential linear unit.
inputs: [x]
outputs: [y]
forward: |
  y = 1.0507009873554805 * elu(x, 1.6732632423543772)
