name: binary_cross_entropy_with_logits
doc: The cross-entropy between sigmoid(input) and a target probability.
inputs:
  input: {}
  target: {}
  weight: {default: null}
  pos_weight: {default: null}
outputs:
  loss: {dtype: input}
autocast: float32
attrs:
  reduction: {type: enum, choices: [none, sum, mean], default: mean}
samples:
  ranges: {target: [0, 1], weight: [0, 2], pos_weight: [0, 2]}
forward: |
  positive = target if pos_weight is None else pos_weight * target
  negative = 1 - target
  if weight is not None:
      positive, negative = weight * positive, weight * negative
  # A side of weight 0 adds nothing, even at an infinite logit.
  each = where((positive == 0) & (input == -inf), 0, positive * log(1 + exp(-input)))
  each += where((negative == 0) & (input == inf), 0, negative * log(1 + exp(input)))
  loss = each if reduction == "none" else sum(each) if reduction == "sum" else mean(each)
