name: adamw
doc: >
  One AdamW step, counted from 1. Pass `out=(param, exp_avg, exp_avg_sq)` to update them in place.
inputs: [param, grad, exp_avg, exp_avg_sq]
outputs:
  new_param: {dtype: param}
  new_exp_avg: {dtype: exp_avg}
  new_exp_avg_sq: {dtype: exp_avg_sq}
attrs:
  step: {type: int}
  lr: {type: float, default: 1e-3}
  beta1: {type: float, default: 0.9}
  beta2: {type: float, default: 0.999}
  eps: {type: float, default: 1e-8}
  weight_decay: {type: float, default: 0.01}
require:
  - step >= 1
  - 0 <= beta1 < 1
  - 0 <= beta2 < 1
  - lr >= 0 and eps >= 0 and weight_decay >= 0
samples:
  ranges: {exp_avg_sq: [0, 4]}
  attrs: {step: [1, 100]}
forward: |
  decay = 1 - lr * weight_decay
  step_size = lr / (1 - beta1**step)
  correction = rsqrt(1 - beta2**step)
  new_exp_avg = beta1 * exp_avg + (1 - beta1) * grad
  new_exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
  new_param = decay * param - step_size * new_exp_avg / (sqrt(new_exp_avg_sq) * correction + eps)
backward: none
