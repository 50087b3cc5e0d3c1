name: quantize_fp8
doc: >
  Divides each group of `group_size` neighbours on the last axis by the group's scale, and rounds to
  float8_e4m3fn. The scale is the group's largest magnitude, or 1e-10 if that is more, over 448. A
  group that holds NaN or an infinity has that as its scale.
inputs: [x]
outputs:
  q: {dtype: float8_e4m3fn}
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
  step = cast(maximum(max(abs(groups), -1), 1e-10) / 448, float32)
  q = flatten(groups / step, -2)
  scale = flatten(step, -2)
backward: none
