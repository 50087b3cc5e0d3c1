name: mse_loss
doc: The squared error.
inputs: [input, target]
outputs: [loss]
autocast: float32
attrs:
  reduction: {type: enum, choices: [none, sum, mean], default: mean}
forward: |
  each = (input - target) ** 2
  loss = each if reduction == "none" else sum(each) if reduction == "sum" else mean(each)
