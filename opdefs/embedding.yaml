name: embedding
doc: >
  The rows of `weight` that `ids` name. An id outside the table, a negative one too, gives a row of
  NaN. The row `padding_idx` is read like any other, but gets no gradient.
inputs:
  ids: {dtype: int}
  weight: {}
outputs:
  y: {dtype: weight}
attrs:
  padding_idx: {type: int, default: null}
require:
  - ndim(weight) == 2, "weight has one row for each id"
  - padding_idx is None or -size(weight, 0) <= padding_idx < size(weight, 0)
samples:
  attrs: {padding_idx: [2, -1]}
  shapes:
    - {ids: [3, 7], weight: [5, 37]}
    - {ids: [19], weight: [11, 16]}
forward: |
  row = expand_dims(ids, -1)
  found = gather(weight, row, 0)
  if padding_idx is not None:
      found = surrogate(found, where(row == padding_idx % size(weight, 0), 0, found))
  y = found if ndim(ids) > 0 else sum(found, 0, keepdims=False)
