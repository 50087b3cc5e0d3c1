name: huber_loss
doc: Half the squared error up to `delta`, and linear beyond.
inputs: [input, target]
outputs: [loss]
autocast: float32
attrs:
  reduction: {type: enum, choices: [none, sum, mean], default: mean}
  delta: {type: float, default: 1.0}
require:
  - delta > 0
forward: |
  error = input - target
  each = where(abs(error) < delta, 0.5 * error**2, delta * (abs(error) - 0.5 * delta))
  loss = each if reduction == "none" else sum(each) if reduction == "sum" else mean(each)
