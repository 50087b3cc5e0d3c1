name: kv_cache_write
doc: >
  The cache, with each token's `values` in its slot on axis 0. Pass `out=cache` to touch only those
  slots. A slot outside the cache, such as -1 for padding, is skipped. If tokens share a slot, one
  of them lands there. Reshape a paged cache to (slots, heads, width) first, which copies nothing.
  The cache holds floats, which may be float8: view a cache of bytes as that type.
inputs:
  cache: {}
  slots: {dtype: int}
  values: {}
outputs:
  new_cache: {dtype: cache}
require:
  - ndim(cache) >= 1, "the slots are axis 0"
  - ndim(values) == ndim(slots) + ndim(cache) - 1, "values has the axes of slots, and then those of one slot"
  - size(values) * size(cache, 0) == size(slots) * size(cache), "each token fills one slot"
  - size(values) == size(values + gather(cache, expand_dims(slots, range(1 - ndim(cache), 0)), 0)), "values has the shape of slots, and then that of one slot"
samples:
  shapes:
    - {cache: [11, 2, 20], slots: [5], values: [5, 2, 20]}
    - {cache: [9, 37], slots: [2, 3], values: [2, 3, 37]}
forward: |
  slot = expand_dims(slots, range(1 - ndim(cache), 0))
  new_cache = scatter(cache, slot, values, 0, unique=True)
