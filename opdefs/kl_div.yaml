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
  # A class of probability 0 adds nothing, even where it is masked with -inf.
  if log_target:
      each = where((exp(target) == 0) & ~isnan(input), 0, exp(target) * (target - input))
  else:
      each = xlogy(target, target) - target * where((target == 0) & (input == -inf), 0, input)
  if reduction == "none":
      loss = each
  elif reduction == "mean":
      loss = mean(each)
  else:
      loss = sum(each) / (size(input, 0) if reduction == "batchmean" else 1)
