// How a kernel walks its operands: tasks, the sweep along a run, and reductions.
#ifndef OPGEN_TILE_H
#define OPGEN_TILE_H

#include "storage.h"

namespace opgen {

// A run is swept in strips of at most this many elements. A tile of columns is no wider.
constexpr i64 STRIP = 1024;

// Each pass goes over a band of short rows before the next pass starts. So the work on one row fills
// the wait for another's result. A band has at most this many rows.
constexpr i64 BAND = 8;

OPGEN_INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }

// Every field of a kernel's parameters takes eight bytes.
template <typename T> struct Argument { alignas(8) T value; };

// The loops of a kernel with N operands. Strides count elements.
template <int N> struct Walk {
  struct Span { i64 size, step, stride[N]; };
  struct Counter { i64 size, stride[N]; };

  i64 streaming;  // The outputs are too large to stay in cache.
  i64 kept_bytes;
  i64 band;  // In rows. A pointwise kernel has no bands, and prefetches this far ahead.
  i64 grid_rank, segment_rank;
  Span lanes, segments, rows;
  // The grid of tasks, whose first three axes cut the spans; then any further loops of segments.
  OPGEN_INLINE const Counter* counters() const { return reinterpret_cast<const Counter*>(this + 1); }
};

template <int N> struct Offsets {
  i64 at[N];
  OPGEN_INLINE i64 operator[](int operand) const { return at[operand]; }

  OPGEN_INLINE void advance(const i64 (&stride)[N], i64 steps) {
#pragma GCC unroll 16
    for (int k = 0; k < N; ++k) at[k] += stride[k] * steps;
  }

  // Moves along `counter` by the lowest digit of `position`, which loses that digit.
  OPGEN_INLINE i64 take_digit(const typename Walk<N>::Counter& counter, i64& position) {
    if (counter.size == 1) return 0;
    const i64 digit = position % counter.size;
    position /= counter.size;
    advance(counter.stride, digit);
    return digit;
  }
};

// One task: `rows` rows, each of `segments` runs of `run` elements.
template <int N> struct Tile {
  const Walk<N>& walk;
  Offsets<N> origin = {};
  i64 run, segments, rows, first_lane, inner_segments;

  OPGEN_INLINE Tile(const Walk<N>& walk, i64 task) : walk(walk) {
    const auto* grid = walk.counters();
    first_lane = origin.take_digit(grid[0], task) * walk.lanes.step;
    run = extent(walk.lanes, first_lane);
    inner_segments = extent(walk.segments, origin.take_digit(grid[1], task) * walk.segments.step);
    rows = extent(walk.rows, origin.take_digit(grid[2], task) * walk.rows.step);
    for (i64 axis = 3; axis < walk.grid_rank; ++axis) origin.take_digit(grid[axis], task);
    segments = inner_segments;
    for (i64 axis = 0; axis < walk.segment_rank; ++axis) segments *= grid[walk.grid_rank + axis].size;
  }

  OPGEN_INLINE Offsets<N> start_of_row(i64 row) const {
    Offsets<N> offsets;  // A copy of `origin` would go through the stack.
#pragma GCC unroll 16
    for (int k = 0; k < N; ++k) offsets.at[k] = origin[k] + walk.rows.stride[k] * row;
    return offsets;
  }

  OPGEN_INLINE Offsets<N> start_of_segment(Offsets<N> offsets, i64 segment) const {
    if (__builtin_expect(segment >= inner_segments, 0)) {
      i64 rest = segment / inner_segments;
      segment %= inner_segments;
      for (i64 axis = 0; axis < walk.segment_rank; ++axis)
        offsets.take_digit(walk.counters()[walk.grid_rank + axis], rest);
    }
    offsets.advance(walk.segments.stride, segment);
    return offsets;
  }

  // Where a segment of a band's row starts in a buffer, in vectors.
  OPGEN_INLINE i64 kept(i64 row, i64 segment) const {
    return (row * segments + segment) * i64(u64(run + LANES - 1) / LANES);
  }

  static OPGEN_INLINE i64 extent(const typename Walk<N>::Span& span, i64 first) {
    return lesser(span.step, span.size - first);
  }
};

// The vector that starts at element j. Counting in bytes spares a division and a product for each.
template <typename V> OPGEN_INLINE V& vector_at(V* vectors, i64 j) {
  return *reinterpret_cast<V*>(reinterpret_cast<char*>(vectors) + j * i64(sizeof(V) / LANES));
}

// The count of a whole vector, known at compile time.
struct Full {
  OPGEN_INLINE constexpr operator int() const { return LANES; }
};

// One turn of a sweep: WAYS whole vectors from j on, each STEP elements after the one before.
template <int WAYS, int STEP, int WAY = 0, typename Body, typename... Stores>
OPGEN_INLINE void turn(i64 j, Body& body, const Stores&... stores) {
  if constexpr (WAY == WAYS) (stores(), ...);
  else turn<WAYS, STEP, WAY + 1>(j, body, stores..., body(j + WAY * STEP, Full(), WAY));
}

// Calls body(j, count, way) for each vector of [first, last). The body computes, and returns a
// function that stores. With no store between them, the compiler interleaves the WAYS vectors of
// one turn, whose long chains of dependent instructions would otherwise wait in line.
template <int WAYS, typename Body> OPGEN_INLINE void sweep(i64 first, i64 last, Body body) {
  i64 j = first;
  for (; j + WAYS * LANES <= last; j += WAYS * LANES) turn<WAYS, LANES>(j, body);
  for (; j < last; j += LANES) body(j, int(lesser(LANES, last - j)), 0)();
}

// The elements of a run at which no shifted read leaves its axis.
struct Interior {
  i64 low = 0, high = __INT64_MAX__;
};

// A count is `Full` only in the interior, so those vectors need no check.
template <int WAYS, typename Body>
OPGEN_INLINE void sweep(i64 first, i64 last, Interior interior, Body body) {
  const i64 high = lesser(last, interior.high);
  for (i64 j = first; j < last;) {
    if (j >= interior.low) {
      for (; j + WAYS * LANES <= high; j += WAYS * LANES) turn<WAYS, LANES>(j, body);
    }
    if (j < last) body(j, int(lesser(LANES, last - j)), 0)();
    j += LANES;
  }
}

// The same vectors, from the last to the first.
template <int WAYS, typename Body>
OPGEN_INLINE void sweep_back(i64 first, i64 last, Interior interior, Body body) {
  const i64 low = first > interior.low ? first : interior.low, high = lesser(last, interior.high);
  for (i64 j = first + i64(u64(last - first - 1) / LANES * LANES); j >= first; j -= LANES) {
    if (j + LANES <= high) {
      for (; j - (WAYS - 1) * LANES >= low; j -= WAYS * LANES) turn<WAYS, -LANES>(j, body);
    }
    if (j >= first) body(j, int(lesser(LANES, last - j)), 0)();
  }
}

template <int WAYS, typename Body> OPGEN_INLINE void sweep_back(i64 first, i64 last, Body body) {
  sweep_back<WAYS>(first, last, Interior(), body);
}

template <typename V, typename T> OPGEN_INLINE V read(const T* p, Full) { return load<V>(p); }

template <typename V, typename T> OPGEN_INLINE V read(const T* p, int count) {
  return load<V>(p, count);
}

template <typename T, typename V> OPGEN_INLINE void write(T* p, V value, Full, bool streaming) {
  streaming ? stream(p, value) : store(p, value);
}

template <typename T, typename V> OPGEN_INLINE void write(T* p, V value, int count, bool) {
  store(p, value, count);
}

// Writes the vectors of a forward turn two at a time, where one instruction makes bfloat16 of both.
struct Couple {
  Real first;

  OPGEN_INLINE void write(BFloat16* p, Real value, int count, bool, int) { store(p, value, count); }

  OPGEN_INLINE void write(BFloat16* p, Real value, Full, bool streaming, [[maybe_unused]] int way) {
#ifdef OPGEN_HAS_BFLOAT16
    using namespace detail;
    if (way % 2 == 0) return void(first = value);
    if (__builtin_expect(__builtin_ia32_kortestzhi(subnormal_lanes(first), subnormal_lanes(value)), 1)) {
      Words both;
      __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first.v), "v"(value.v));
      return streaming ? write_around_cache(p - LANES, both) : detail::write(p - LANES, both);
    }
    opgen::write(p - LANES, first, Full(), streaming);
#endif
    opgen::write(p, value, Full(), streaming);
  }
};

namespace detail {

// Lane i of the result is lane SOURCE(i) of a followed by b.
template <int (*SOURCE)(int)> OPGEN_INLINE Real mix(Real a, Real b) { return Real(shuffle<SOURCE>(a.v, b.v)); }
template <int (*SOURCE)(int)> OPGEN_INLINE Bool mix(Bool a, Bool b) { return Bool(shuffle<SOURCE>(a.v, b.v)); }
template <int (*SOURCE)(int)> OPGEN_INLINE Int mix(Int a, Int b) {
#if OPGEN_REAL_BITS == 32
  return Int(shuffle<SOURCE>(a.low, b.low), shuffle<SOURCE>(a.high, b.high));
#else
  return Int(shuffle<SOURCE>(a.v, b.v));
#endif
}

}  // namespace detail

// An element of each in turn.
template <typename T, typename V, typename Count>
OPGEN_INLINE void write_pairs(T* p, V even, V odd, Count count, bool streaming) {
  using namespace detail;
  const V first = mix<zipped_lanes<0>>(even, odd), second = mix<zipped_lanes<LANES / 2>>(even, odd);
  if constexpr (SAME<Count, Full>) {
    opgen::write(p, first, count, streaming), opgen::write(p + LANES, second, count, streaming);
  } else {
    store(p, first, int(lesser(2 * count, LANES)));
    if (2 * count > LANES) store(p + LANES, second, 2 * count - LANES);
  }
}

// Whether it writes an array that it has just read, whose lines are then in the cache anyway. To
// stream those out takes a third longer. Each list ends with nullptr.
template <int N, int M>
OPGEN_INLINE bool in_place(const void* const (&loads)[N], const void* const (&stores)[M]) {
  for (int load = 0; load < N - 1; ++load) {
    for (int store = 0; store < M - 1; ++store) {
      if (loads[load] == stores[store]) return true;
    }
  }
  return false;
}

// An address that may lie outside the array, as only a prefetch's may.
template <typename T> OPGEN_INLINE const T* ahead(const T* p, i64 elements) {
  return reinterpret_cast<const T*>(u64(p) + u64(elements) * sizeof(T));
}

// Once for each cache line of a sweep's turn.
template <int PURPOSE = 0, typename T> OPGEN_INLINE void prefetch_line(const T* p, i64 j, int way) {
  if (way * LANES * sizeof(T) % 64 == 0) __builtin_prefetch(ahead(p, j), PURPOSE, 3);
}

// Fetches the lines of a result, ready for writing. Lines that will be streamed must stay out of the
// cache, and GCC lifts a prefetch out of an `if`. So these then aim at one spot on the stack.
template <typename T> struct Claim {
  static constexpr int WRITE = 1;
  const T* const start;
  const i64 moving;

  OPGEN_INLINE Claim(T* result, bool streaming)
      : start(streaming ? static_cast<T*>(__builtin_frame_address(0)) : result), moving(streaming ? 0 : -1) {}

  OPGEN_INLINE void line(i64 j, int way) const {
    prefetch_line<WRITE>(start, ((j - way * LANES) & moving) + way * LANES, way);
  }
};

// NumPy aligns to 16 bytes, and a load that straddles two cache lines counts as two. So a run that
// all the rows of a tile read, such as a norm's weight, is worth a copy.
class AlignedRun {
 public:
  template <typename T> OPGEN_INLINE const T* of(const T* p, i64 run, i64 rows) {
    const u64 bytes = u64(run) * sizeof(T);
    if (rows < 8 || u64(p) % OPGEN_VECTOR_BYTES == 0 || bytes < 256 || bytes > sizeof copy_) return p;
    if (p != source_ || bytes > bytes_) __builtin_memcpy(copy_, source_ = p, bytes_ = bytes);
    return reinterpret_cast<const T*>(copy_);
  }

 private:
  alignas(64) char copy_[8192];
  const void* source_ = nullptr;
  u64 bytes_ = 0;
};

// Positions that are known to be below 2^31 need no carries. The ways of a turn share a broadcast.
OPGEN_INLINE Int small_iota(i64 first, i64 step, [[maybe_unused]] int way) {
#if OPGEN_REAL_BITS == 32
  const detail::Words places = detail::Words(detail::lane_numbers()) + u32(way * LANES);
  return Int(u32(first - way * LANES * step) + places * u32(step), detail::Words{});
#else
  return iota(first, step);
#endif
}

struct Sum {
  static OPGEN_INLINE Real identity(Real) { return Real(0.0); }
  static OPGEN_INLINE Int identity(Int) { return Int(0); }
  template <typename V> static OPGEN_INLINE V combine(V a, V b) { return a + b; }
  template <typename V> static OPGEN_INLINE V fold(V a) { return lane_sum(a); }
};

struct Max {
  static OPGEN_INLINE Real identity(Real) { return Real(-INF); }
  static OPGEN_INLINE Int identity(Int) { return Int(-__INT64_MAX__ - 1); }
  template <typename V> static OPGEN_INLINE V combine(V a, V b) { return maximum(a, b); }
  template <typename V> static OPGEN_INLINE V fold(V a) { return lane_max(a); }
};

struct Min {
  static OPGEN_INLINE Real identity(Real) { return Real(INF); }
  static OPGEN_INLINE Int identity(Int) { return Int(__INT64_MAX__); }
  template <typename V> static OPGEN_INLINE V combine(V a, V b) { return minimum(a, b); }
  template <typename V> static OPGEN_INLINE V fold(V a) { return lane_min(a); }
};

// Gathers the results of short stretches. A sum of reals keeps what each addition rounds away,
// so that its error does not grow with the length of the row.
template <typename Op, typename V> struct Running {
  V total = Op::identity(V());
  OPGEN_INLINE void add(V part) { total = Op::combine(total, part); }
  OPGEN_INLINE V with(V part) const { return Op::combine(total, part); }
};

template <> struct Running<Sum, Real> {
  Real total = Real(0.0), lost = Real(0.0);

  OPGEN_INLINE void add(Real part) {
    const Real sum = total + part, share = sum - total;
    lost = lost + where(isfinite(sum), (total - (sum - share)) + (part - share), Real(0.0));
    total = sum;
  }

  OPGEN_INLINE Real with(Real part) const { return total + (part + lost); }
};

// One result for a row, in every lane.
template <typename Op, typename V, int WAYS> struct Total {
  V part[WAYS];
  Running<Op, V> running;
  i64 pending = 0;

  OPGEN_INLINE Total() { clear(); }
  OPGEN_INLINE void add(i64, V value, Full, int way) { part[way] = Op::combine(part[way], value); }

  OPGEN_INLINE void add(i64, V value, int count, int) {
    part[0] = Op::combine(part[0], where(first_lanes(count), value, Op::identity(V())));
  }

  // Comes before each strip.
  OPGEN_INLINE void expect(i64 elements) {
    pending += elements;
    if (__builtin_expect(pending > STRIP, 0)) {
      running.add(joined());
      clear();
      pending = elements;
    }
  }

  OPGEN_INLINE V result() const { return Op::fold(running.with(joined())); }

 private:
  OPGEN_INLINE void clear() {
#pragma GCC unroll 4
    for (int way = 0; way < WAYS; ++way) part[way] = Op::identity(V());
  }

  OPGEN_INLINE V joined() const {
    if constexpr (WAYS == 1) return part[0];
    else if constexpr (WAYS == 2) return Op::combine(part[0], part[1]);
    else return Op::combine(Op::combine(part[0], part[1]), Op::combine(part[2], part[3]));
  }
};

// One result for each column of a tile.
template <typename Op, typename V> struct Totals {
  static constexpr i64 STRETCH = 64;
  V part[STRIP / LANES];
  union { Running<Op, V> running[STRIP / LANES]; };  // Built only as far as the tile is wide.
  const i64 vectors;
  i64 pending = 0;

  OPGEN_INLINE explicit Totals(i64 run) : vectors((run + LANES - 1) / LANES) {
    for (i64 k = 0; k < vectors; ++k) part[k] = Op::identity(V()), running[k] = {};
  }

  OPGEN_INLINE void add(i64 j, V value, int, int) {
    part[u64(j) / LANES] = Op::combine(part[u64(j) / LANES], value);
  }

  OPGEN_INLINE void expect(i64) {
    if (++pending <= STRETCH) return;
    for (i64 k = 0; k < vectors; ++k) running[k].add(part[k]), part[k] = Op::identity(V());
    pending = 1;
  }

  OPGEN_INLINE const V* result() {
    for (i64 k = 0; k < vectors; ++k) part[k] = running[k].with(part[k]);
    return part;
  }
};

}  // namespace opgen

#endif
