// Scans: along a row, where a vector holds neighbouring steps, and down columns, a lane for each.
#ifndef OPGEN_SCAN_H
#define OPGEN_SCAN_H

#include "tile.h"

namespace opgen {

struct Linear {};    // h = a * h + b
struct Previous {};  // The value of one step earlier, and 0 at the first.

namespace detail {

// The lane of a vector's n-th step, and the other way round.
template <bool REVERSE> constexpr int step_lane(int n) { return REVERSE ? LANES - 1 - n : n; }
template <bool REVERSE> constexpr int last_step(int) { return step_lane<REVERSE>(LANES - 1); }

// For the second block of each pair of blocks, the end of the first. For the first, `mix`'s b.
template <bool REVERSE, int BLOCK> constexpr int block_before(int i) {
  const int n = step_lane<REVERSE>(i);
  return n & BLOCK ? step_lane<REVERSE>((n & -BLOCK) - 1) : LANES + i;
}

// The step before each, where `mix`'s b is the vector before.
template <bool REVERSE> constexpr int step_before(int i) {
  const int n = step_lane<REVERSE>(i);
  return n ? step_lane<REVERSE>(n - 1) : LANES + last_step<REVERSE>(0);
}

template <typename V> OPGEN_INLINE V padded(V value, Full, V) { return value; }
template <typename V> OPGEN_INLINE V padded(V value, int count, V rest) {
  return where(first_lanes(count), value, rest);
}

OPGEN_INLINE Real advance(Real a, Real h, Real b) { return fma(a, h, b); }
OPGEN_INLINE Int advance(Int a, Int h, Int b) { return a * h + b; }

template <typename Op, bool REVERSE, int BLOCK = 1, typename V> OPGEN_INLINE V prefixes(V x) {
  if constexpr (BLOCK == LANES) return x;
  else {
    const V before = mix<block_before<REVERSE, BLOCK>>(x, Op::identity(V()));
    return prefixes<Op, REVERSE, 2 * BLOCK>(Op::combine(before, x));
  }
}

// Leaves in each lane the factor and the term of all the vector's steps up to its own.
template <bool REVERSE, int BLOCK = 1, typename V> OPGEN_INLINE void compose(V& a, V& b) {
  if constexpr (BLOCK < LANES) {
    b = advance(a, mix<block_before<REVERSE, BLOCK>>(b, V(0)), b);
    a = a * mix<block_before<REVERSE, BLOCK>>(a, V(1));
    compose<REVERSE, 2 * BLOCK>(a, b);
  }
}

// One step after another. Lanes beyond `count` get the last result.
OPGEN_OUTLINE Floats step_by_step(Floats a, Floats b, Floats h, int count, bool reverse, bool starts) {
  for (int n = 0; n < count; ++n, starts = false) {
    const int l = reverse ? count - 1 - n : n;
    h = starts ? Real(b[l]).v : multiply_add(Real(a[l]).v, h, Real(b[l]).v);
    b[l] = h[0];
  }
  for (int l = count; l < LANES; ++l) b[l] = h[0];
  return b;
}

}  // namespace detail

// What a row's scan takes from one vector to the next. A sum does not lose accuracy on the way.
template <typename Op, typename V, bool REVERSE> struct Carry {
  Running<Op, V> before;

  template <typename Count> OPGEN_INLINE V step(Count count, V x) {
    using namespace detail;
    const V own = prefixes<Op, REVERSE>(padded(x, count, Op::identity(V())));
    const V result = before.with(own);
    before.add(mix<last_step<REVERSE>>(own, own));
    return result;
  }
};

template <typename V, bool REVERSE> struct Carry<Linear, V, REVERSE> {
  V h = V(0);
  bool starts = true;

  template <typename Count> OPGEN_INLINE V step(Count count, V a, V b) {
    using namespace detail;
    V factors = padded(a, count, V(1)), terms = padded(b, count, V(0));
    compose<REVERSE>(factors, terms);
    V result = advance(factors, h, terms);
    // A product of factors may overflow where the steps do not, and the first factor has no part.
    if constexpr (SAME<V, Real>) {
      if (__builtin_expect(any(!isfinite(result)), 0))
        result = Real(step_by_step(a.v, b.v, h.v, count, REVERSE, starts));
    }
    h = mix<last_step<REVERSE>>(result, result);
    starts = false;
    return result;
  }
};

template <typename V, bool REVERSE> struct Carry<Previous, V, REVERSE> {
  V before = V(0);

  template <typename Count> OPGEN_INLINE V step(Count count, V x) {
    x = detail::padded(x, count, V(0));
    const V result = detail::mix<detail::step_before<REVERSE>>(x, before);
    before = x;
    return result;
  }
};

// The same for each column of a tile, from one segment to the next.
template <typename Op, typename V> struct Carries {
  union { Running<Op, V> before[STRIP / LANES]; };  // Built only as far as the tile is wide.

  OPGEN_INLINE Carries() {}

  OPGEN_INLINE V step(i64 j, bool starts, V x) {
    Running<Op, V>& own = before[u64(j) / LANES];
    if (starts) own = {};
    const V result = own.with(x);
    own.add(x);
    return result;
  }
};

template <typename V> struct Carries<Linear, V> {
  V h[STRIP / LANES];

  OPGEN_INLINE V step(i64 j, bool starts, V a, V b) {
    V& own = vector_at(h, j);
    return own = starts ? b : detail::advance(a, own, b);
  }
};

template <typename V> struct Carries<Previous, V> {
  V before[STRIP / LANES];

  OPGEN_INLINE V step(i64 j, bool starts, V x) {
    const V result = starts ? V(0) : vector_at(before, j);
    vector_at(before, j) = x;
    return result;
  }
};

}  // namespace opgen

#endif
