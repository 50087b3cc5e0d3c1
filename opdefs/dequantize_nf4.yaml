name: dequantize_nf4
doc: >
  Unpacks 4-bit NormalFloat values as bitsandbytes stores them. Each byte on the last axis of
  `packed` holds two codes, the first in its high bits. Each block of `block_size` values is
  multiplied by its entry on the last axis of `absmax`.
inputs:
  packed: {dtype: int}
  absmax: {}
outputs:
  y: {dtype: absmax}
attrs:
  block_size: {type: int, default: 64}
require:
  - block_size >= 2 and block_size % 2 == 0
  - ndim(absmax) == ndim(packed), "to use the buffers of bitsandbytes, flatten both"
  - size(absmax, -1) * block_size == 2 * size(packed, -1), "absmax has one entry for each block"
samples:
  ranges: {packed: [0, 255], absmax: [0.01, 3]}
  attrs: {block_size: [64]}
  shapes:
    - {packed: [3, 64], absmax: [3, 2]}
    - {packed: [160], absmax: [5]}
forward: |
  levels = [
      -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
      -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
      0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
      0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
  ]
  blocks = unflatten(packed, -1, (-1, block_size // 2))
  scale = expand_dims(absmax, -1)
  first, second = levels[(blocks >> 4) & 15] * scale, levels[blocks & 15] * scale
  y = flatten(concat([first, second], -1, interleaved=True), -2)
