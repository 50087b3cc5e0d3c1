name: sigmoid_focal_loss
doc: >
  Binary cross-entropy with easy examples weighted down, as in torchvision. A negative `alpha`
  weights both classes alike.
inputs: [inputs, targets]
outputs: [loss]
autocast: float32
attrs:
  alpha: {type: float, default: 0.25}
  gamma: {type: float, default: 2.0}
  reduction: {type: enum, choices: [none, sum, mean], default: none}
require:
  - alpha <= 1
  - gamma >= 0
samples:
  ranges: {targets: [0, 1]}
forward: |
  entropy = targets * log(1 + exp(-inputs)) + (1 - targets) * log(1 + exp(inputs))
  miss = targets * sigmoid(-inputs) + (1 - targets) * sigmoid(inputs)
  # Where miss has underflowed, the slope of its power may be infinite.
  focus = miss**2 if gamma == 2 else where(miss == 0, 0**gamma, miss**gamma)
  each = entropy * focus
  if alpha >= 0:
      each = each * (alpha * targets + (1 - alpha) * (1 - targets))
  loss = each if reduction == "none" else sum(each) if reduction == "sum" else mean(each)
