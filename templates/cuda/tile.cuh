// Which elements a thread works on. A team of threads takes a task, and shares out its packs.
#ifndef OPGEN_TILE_CUH
#define OPGEN_TILE_CUH

#include "pack.cuh"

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

// A kernel says what is known of its loops in a struct `Loops`:
//
//   Index      the type of an offset, which counts elements
//   PACK       the elements that a thread moves at once
//   WHOLE      whether every pack is full and aligned, so that nothing is checked for an element
//   SKEWED_BY  unless -1, the operand whose rows start anywhere in a pack. Each row's packs are
//              moved back to that operand's boundaries, so that only the first and last are partial
//   OPERANDS   how many there are. Several with the same strides may count as one
//   GRID       the axes of the grid of tasks. Those numbered LANES_AT, SEGMENTS_AT and ROWS_AT,
//              unless -1, cut the three spans
//   SEGMENTS   the loops that a reduction covers besides the lanes
//   COLUMNS    whether a run is one pack, as the lanes are not reduced

// A pack. In operand k it starts `lane` elements along the run that starts at `at[k]`.
template <typename Loops> struct Spot {
  using Index = typename Loops::Index;
  static constexpr int PACK = Loops::PACK;
  static constexpr bool WHOLE = Loops::WHOLE;

  Index at[Loops::OPERANDS], lane;
  Index left;  // elements of the run from `lane` on
  bool in_row;

  OPGEN_INLINE bool exists() const { return in_row && left > 0; }

  OPGEN_INLINE bool is_full() const {
    return WHOLE ? exists() : in_row && left >= PACK && (Loops::SKEWED_BY < 0 || lane >= 0);
  }

  // Bit v says whether element v exists.
  OPGEN_INLINE unsigned present() const {
    if (WHOLE) return exists() ? ~0u : 0;
    const int count = in_row ? int(max(min(left, Index(PACK)), Index(0))) : 0;
    const int skipped = Loops::SKEWED_BY < 0 ? 0 : int(max(-lane, Index(0)));
    return opaque((1u << count) - 1) >> skipped << skipped;
  }

  OPGEN_INLINE bool has(int v) const { return present() >> v & 1; }

  // The pack so many further along the run.
  OPGEN_INLINE Spot further(Index packs) const {
    Spot spot = *this;
    spot.lane += PACK * packs, spot.left -= PACK * packs;
    return spot;
  }

  OPGEN_INLINE void advance(const long long (&stride)[Loops::OPERANDS], Index steps) {
#pragma unroll
    for (int k = 0; k < Loops::OPERANDS; ++k) at[k] += Index(stride[k]) * steps;
  }
};

template <typename Loops> struct Tile {
  Spot<Loops> origin;
  typename Loops::Index segments, rows, first_lane;  // No rows, for a task past the end.
};

template <typename Loops> struct Walk {
  using Index = typename Loops::Index;
  static constexpr int N = Loops::OPERANDS, GRID = Loops::GRID, SEGMENTS = Loops::SEGMENTS;

  struct Span { long long size, step, stride[N]; };
  struct Counter { Divisor divisor; long long stride[N]; };

  long long tasks, share;  // A row has `share` packs.
  Divisor packs;           // In a run.
  Span lanes, segments;
  Span rows;  // They are dealt out in `step` rounds, of which the last reaches `size` tasks.
  Counter counters[GRID + (SEGMENTS > 1 ? SEGMENTS - 1 : 0)];

  OPGEN_INLINE Tile<Loops> tile(Index task) const {
    Tile<Loops> tile = {{{}, 0, Index(lanes.size), true}, Index(segments.size), 1, 0};
    const bool exists = task < Index(tasks);
    if (!exists) task = 0;
#pragma unroll
    for (int axis = 0; axis < GRID; ++axis) {
      const Index digit = axis == GRID - 1 ? task : counters[axis].divisor.take_digit(task);
      tile.origin.advance(counters[axis].stride, digit);
      if (axis == Loops::LANES_AT) tile.origin.left = extent(lanes, digit), tile.first_lane = digit;
      if (axis == Loops::SEGMENTS_AT) tile.segments = extent(segments, digit);
      if (axis == Loops::ROWS_AT) tile.rows = Index(rows.step) - (digit >= Index(rows.size));
    }
    if (!exists) tile.rows = 0;
    return tile;
  }

  // The first pack of one of a tile's rows.
  OPGEN_INLINE Spot<Loops> start(const Tile<Loops>& tile, Index row) const {
    Spot<Loops> spot = tile.origin;
    spot.in_row = row < tile.rows;
    if (Loops::ROWS_AT >= 0) spot.advance(rows.stride, spot.in_row ? row : 0);
    return spot;
  }

  // Pack number `position` of a row, counting along each run and then through the segments.
  OPGEN_INLINE Spot<Loops> spot(const Tile<Loops>& tile, Index row, Index position) const {
    Spot<Loops> spot = start(tile, row);
    if constexpr (SEGMENTS > 0) {
      if (position >= Index(share)) spot.in_row = false, position = 0;
      if (!Loops::COLUMNS) spot.lane = Loops::PACK * packs.take_digit(position);
#pragma unroll
      for (int axis = GRID; axis < GRID + SEGMENTS - 1; ++axis)
        spot.advance(counters[axis].stride, counters[axis].divisor.take_digit(position));
      if (Loops::SEGMENTS_AT >= 0 && position >= tile.segments) spot.in_row = false, position = 0;
      spot.advance(segments.stride, position);
    } else {
      spot.lane = Loops::PACK * position;
      if constexpr (Loops::SKEWED_BY >= 0) spot.lane -= spot.at[Loops::SKEWED_BY] & (Loops::PACK - 1);
    }
    spot.left -= spot.lane;
    return spot;
  }

  // The number of the pack that is so far from the end of a row.
  OPGEN_INLINE Index mirrored(Index position) const {
    return position < Index(share) ? Index(share) - 1 - position : position;
  }

  static OPGEN_INLINE Index extent(const Span& span, Index digit) {
    return min(Index(span.step), Index(span.size) - digit * Index(span.step));
  }
};

}  // namespace opgen

#endif
