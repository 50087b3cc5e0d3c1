name: cross_entropy
doc: >
  The negative log-likelihood of integer classes under softmax(logits), which is never stored.
  A target that is neither a class nor `ignore_index` makes its loss NaN.
inputs:
  logits: {}
  target: {dtype: int}
  weight: {default: null, along: axis, grad: false}
outputs:
  loss: {dtype: logits}
autocast: float32
attrs:
  ignore_index: {type: int, default: -100}
  reduction: {type: enum, choices: [none, sum, mean], default: mean}
  label_smoothing: {type: float, default: 0.0}
  axis: {type: axis, default: 1}
require:
  - 0 <= label_smoothing <= 1
  - ndim(target) == ndim(logits) - 1, "target has the shape of logits without the axis of classes"
  - size(target) * size(logits, axis) == size(logits), "there is one target for each row of logits"
samples:
  ranges: {target: [0, 4], weight: [0.1, 2]}
  attrs: {ignore_index: [-100, 2], label_smoothing: [0, 0.2], axis: [1]}
  shapes:
    - {logits: [7, 37], target: [7], weight: [37]}
    - {logits: [3, 5, 19], target: [3, 19], weight: [5]}
forward: |
  label = expand_dims(target, axis)
  hit = index(logits, axis) == label
  top = stop_gradient(max(logits, axis))
  shifted = logits - top
  log_total = log(sum(exp(shifted), axis))
  # One lookup finds what the sum would, and the sum's gradient needs no scatter.
  picked = surrogate(gather(logits, label, axis, fill=0) - top, sum(where(hit, shifted, 0), axis))
  # A class of weight 0 adds nothing, even where it is masked with -inf.
  scale = 1 if weight is None else sum(where(hit, weight, 0), axis)
  each = scale * (log_total - (picked if weight is None else where(scale == 0, 0, picked)))
  if label_smoothing > 0:
      surprise = log_total - (shifted if weight is None else where(weight == 0, 0, logits) - top)
      spread = mean(surprise if weight is None else weight * surprise, axis)
      each = (1 - label_smoothing) * each + label_smoothing * spread
  counted = label != ignore_index
  known = (label >= 0) & (label < size(logits, axis))
  each = where(counted, where(known, each, nan), 0)
  if reduction == "none":
      loss = sum(each, axis, keepdims=False)
  elif reduction == "sum":
      loss = sum(each)
  else:
      loss = sum(each) / sum(broadcast_like(where(counted, scale, 0.0), each))
