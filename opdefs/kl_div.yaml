name: kl_div
doc: >
  The Kullback-Leibler divergence of log-probabilities `input` from probabilities `target`, or from
  their logarithms if `log_target`. `batchmean` divides the sum by the size of axis 0.
inputs: [input, target]
outputs: [loss]
autocast: float32
attrs:
  reduction: {type: enum, choices: [none, sum, mean, batchmean], default: mean}
  log_target: {type: bool, default: false}
samples:
  ranges: {target: [0.01, 1]}
forward: |
  each = exp(target) * (target - input) if log_target else xlogy(target, target) - target * input
  if reduction == "none":
      loss = each
  elif reduction == "mean":
      loss = mean(each)
  else:
      loss = sum(each) / (size(input, 0) if reduction == "batchmean" else 1)
