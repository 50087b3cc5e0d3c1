doc: >
  Mamba's selective scan. u, delta and z are (batch, channels, time), A is (channels, states), B and
  C are (batch, states, time), and D and delta_bias have one entry for each channel.
inputs:
  u: {}
  delta: {}
  A: {}
  B: {}
  C: {}
  D: {default: null, along: 1}
  z: {default: null}
  delta_bias: {default: null, along: 1}
outputs:
  y: {dtype: u}
attrs:
  delta_softplus: {type: bool, default: false}
require:
  - ndim(u) == 3 and ndim(A) == 2 and ndim(B) == 3 and ndim(C) == 3
samples:
  ranges: {delta: [0.1, 1], delta_bias: [0, 0.5], A: [-2, -0.1]}
  shapes:
    - {u: [2, 3, 37], delta: [2, 3, 37], A: [3, 4], B: [2, 4, 37], C: [2, 4, 37],
       D: [3], z: [2, 3, 37], delta_bias: [3]}
forward: |
  biased = delta if delta_bias is None else delta + delta_bias
  step = softplus(biased) if delta_softplus else biased
  # These have the axes (batch, channels, states, time).
  decay = exp(step[:, :, None] * A[..., None])
  state = recur(decay, (step * u)[:, :, None] * B[:, None], -1)
  read = sum(state * C[:, None], 2, keepdims=False)
  skipped = read if D is None else read + D * u
  y = skipped if z is None else skipped * silu(z)
