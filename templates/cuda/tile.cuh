// Which elements a thread works on. A team of threads takes a task, and shares out its packs.
#ifndef OPGEN_TILE_CUH
#define OPGEN_TILE_CUH

#include "opgen.cuh"

namespace opgen {

// Every field of a kernel's parameters takes eight bytes.
template <typename T> struct Argument { alignas(8) T value; };

struct Divisor {
  long long size, magic, shift;

  // Returns position % size and leaves position / size, by a multiplication.
  OPGEN_INLINE int take_digit(int& position) const {
    const int whole = position;
    position = int((__umulhi(unsigned(whole), unsigned(magic)) + unsigned(whole)) >> int(shift));
    return whole - position * int(size);
  }

  OPGEN_INLINE long long take_digit(long long& position) const {
    const long long whole = position;
    position /= size;
    return whole - position * size;
  }
};

// A pack: `count` elements, at `at[k]` in operand k. A count of 0 is a pack past the end.
template <typename Index, int N> struct Spot {
  Index at[N];
  int count;

  OPGEN_INLINE void advance(const long long (&stride)[N], Index steps) {
#pragma unroll
    for (int k = 0; k < N; ++k) at[k] += Index(stride[k]) * steps;
  }
};

template <typename Index, int N> struct Tile {
  Spot<Index, N> origin;
  Index run, segments, rows, first_lane;  // No rows, for a task past the end.
};

// The loops of a kernel with N operands. The grid of tasks has GRID axes; those numbered LANES_AT,
// SEGMENTS_AT and ROWS_AT, unless -1, cut the three spans. A reduction covers SEGMENTS loops
// besides the lanes. Strides count elements.
template <typename Index, int PACK, int N, int GRID, int SEGMENTS, int LANES_AT, int SEGMENTS_AT,
          int ROWS_AT>
struct Walk {
  struct Span { long long size, step, stride[N]; };
  struct Counter { Divisor divisor; long long stride[N]; };

  long long tasks, share;  // A row has `share` packs.
  Divisor packs;           // In a run.
  Span lanes, segments, rows;
  Counter counters[GRID + (SEGMENTS > 1 ? SEGMENTS - 1 : 0)];

  OPGEN_INLINE Tile<Index, N> tile(Index task) const {
    Tile<Index, N> tile = {{}, Index(lanes.size), Index(segments.size), 1, 0};
    const bool exists = task < Index(tasks);
    if (!exists) task = 0;
#pragma unroll
    for (int axis = 0; axis < GRID; ++axis) {
      const Index digit = axis == GRID - 1 ? task : counters[axis].divisor.take_digit(task);
      tile.origin.advance(counters[axis].stride, digit);
      if (axis == LANES_AT) tile.run = extent(lanes, digit), tile.first_lane = digit;
      if (axis == SEGMENTS_AT) tile.segments = extent(segments, digit);
      if (axis == ROWS_AT) tile.rows = extent(rows, digit);
    }
    if (!exists) tile.rows = 0;
    return tile;
  }

  // A tile's first `count` elements in one of its rows.
  OPGEN_INLINE Spot<Index, N> start(const Tile<Index, N>& tile, Index row, Index count) const {
    Spot<Index, N> spot = tile.origin;
    if (ROWS_AT >= 0 && row < tile.rows) spot.advance(rows.stride, row);
    spot.count = row < tile.rows ? int(min(count, Index(PACK))) : 0;
    return spot;
  }

  // Pack number `position` of a row, counting along each run and then through the segments.
  OPGEN_INLINE Spot<Index, N> spot(const Tile<Index, N>& tile, Index row, Index position) const {
    const bool exists = position < Index(share);
    if (!exists) position = 0;
    const Index lane = PACK * (SEGMENTS == 0 ? position : packs.take_digit(position));
    Spot<Index, N> spot = start(tile, row, max(tile.run - lane, Index(0)));
    spot.advance(lanes.stride, lane);
    if (SEGMENTS > 0) {
#pragma unroll
      for (int axis = GRID; axis < GRID + SEGMENTS - 1; ++axis)
        spot.advance(counters[axis].stride, counters[axis].divisor.take_digit(position));
      if (position < tile.segments) spot.advance(segments.stride, position);
      else spot.count = 0;
    }
    if (!exists) spot.count = 0;
    return spot;
  }

  static OPGEN_INLINE Index extent(const Span& span, Index digit) {
    return min(Index(span.step), Index(span.size) - digit * Index(span.step));
  }
};

}  // namespace opgen

#endif
