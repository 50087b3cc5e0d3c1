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
  # A side of weight 0 adds nothing, even at an infinite logit.
  entropy = where((targets == 0) & (inputs == -inf), 0, targets * log(1 + exp(-inputs)))
  entropy += where((targets == 1) & (inputs == inf), 0, (1 - targets) * log(1 + exp(inputs)))
  z = surrogate(inputs, clip(inputs, -1000, 1000))  # beyond, the slope is 0, and inf * 0 is not
  miss = targets * sigmoid(-z) + (1 - targets) * sigmoid(z)
  if gamma == 2:
      focus = miss**2
  elif 0 < gamma < 1:
      # The power's own slope overflows at a tiny miss. This form divides by miss last.
      focus = where(miss == 0, 0, surrogate(miss**gamma, exp(gamma * log(miss))))
  else:
      focus = where(miss == 0, 0**gamma, miss**gamma)
  if alpha >= 0:
      focus = focus * (alpha * targets + (1 - alpha) * (1 - targets))
  if alpha == 0 or alpha == 1:
      entropy = where((focus == 0) & isinf(entropy), 0, entropy)
  each = entropy * focus
  loss = each if reduction == "none" else sum(each) if reduction == "sum" else mean(each)
