name: quantize_int8
doc: >
  Rounds each group of `group_size` neighbours on the last axis to whole multiples, from -127 to
  127, of the group's scale. That is its largest magnitude, or 1e-10 if that is more, over 127. A
  group that holds NaN or an infinity has that as its scale, and q is 0 there.
inputs: [x]
outputs:
  q: {dtype: int8}
  scale: {dtype: float32}
attrs:
  group_size: {type: int, default: 128}
require:
  - group_size >= 1
  - size(x, -1) % group_size == 0, "the last axis holds whole groups"
samples:
  attrs: {group_size: [32, 1]}
  shapes: [[3, 256]]
forward: |
  groups = unflatten(x, -1, (-1, group_size))
  step = cast(maximum(max(abs(groups), -1), 1e-10) / 127, float32)
  q = flatten(rint(groups / step), -2)
  scale = flatten(step, -2)
backward: none
