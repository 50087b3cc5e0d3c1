name: topk_softmax
doc: >
  A router: the `k` experts with the largest logits on the last axis, best first, and their weights.
  These are the softmax of the chosen logits, or without `renormalize` their share of the softmax of
  all. Ties go to the lowest expert, and one that is masked with -inf has weight 0.
inputs: [logits]
outputs: [weights, experts]
attrs:
  k: {type: int}
  renormalize: {type: bool, default: true}
require:
  - 1 <= k <= 32
  - k <= size(logits, -1), "there are at least k experts"
samples:
  attrs: {k: [2, 1, 5]}
saves: [logits, weights, experts]
forward: |
  experts = argtopk(logits, k, -1)
  chosen = gather(logits, experts, -1)
  if renormalize:
      weights = softmax(chosen)
  else:
      top = stop_gradient(max(logits, -1))
      weights = exp(chosen - top) / sum(exp(logits - top), -1)
backward: |
  shares = weights * dweights
  total = sum(shares, -1)
  if renormalize:
      dlogits = scatter(broadcast_like(0, logits), experts, shares - weights * total, -1, unique=True)
  else:
      dlogits = scatter(-total * softmax(logits), experts, shares, -1, add=True)
