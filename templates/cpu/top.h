// The positions of a row's largest elements.
#ifndef OPGEN_TOP_H
#define OPGEN_TOP_H

#include "lookup.h"
#include "scan.h"

namespace opgen {

namespace detail {

// Whether a later element ranks above an earlier one. NaN is above all the rest.
OPGEN_INLINE Bool beats(Real later, Real earlier) { return (!(later <= earlier)) & (earlier == earlier); }
OPGEN_INLINE Bool beats(Int later, Int earlier) { return later > earlier; }

OPGEN_INLINE Real all_lanes(const Real& x, int l) { return Real(x.v[l] - Floats{}); }
OPGEN_INLINE Int all_lanes(const Int& x, int l) { return Int(lane(x, l)); }

OPGEN_INLINE unsigned lane_bits(Bool c) {
#ifdef OPGEN_X86
  return OPGEN_X86(movmsk)(Floats(c.v));
#else
  const Real weights(__builtin_convertvector((Mask{} + 1) << lane_numbers(), Floats));
  return unsigned(lane_sum(where(c, weights, Real(0))).v[0]);
#endif
}

}  // namespace detail

// The MOST largest so far, in order. Only an element that beats the last of them is looked at alone.
template <typename V, int MOST> struct Top {
  static constexpr int VECTORS = (MOST + LANES - 1) / LANES;
  V values[VECTORS];
  Int positions[VECTORS];
  Bool empty[VECTORS];

  OPGEN_INLINE Top() {
    for (int k = 0; k < VECTORS; ++k) values[k] = V(0), positions[k] = Int(0), empty[k] = Bool(true);
  }

  OPGEN_INLINE void add(i64 j, V x, int count) {
    using namespace detail;
    const V last = all_lanes(values[VECTORS - 1], (MOST - 1) % LANES);
    const unsigned wanted = j < MOST ? ~0u : lane_bits(beats(x, last));
    for (unsigned left = wanted & ((1u << count) - 1); left; left &= left - 1) {
      const int l = __builtin_ctz(left);
      insert(all_lanes(x, l), Int(j + l));
    }
  }

  template <typename T> OPGEN_INLINE void write(T* p, i64 stride, i64 count) const {
    Int found[VECTORS];  // Indexing a copy leaves the members in registers.
    for (int k = 0; k < VECTORS; ++k) found[k] = positions[k];
    for (i64 n = 0; n < count; ++n) detail::write(p + n * stride, T(lane(found[n / LANES], n % LANES)));
  }

 private:
  // Those that it beats move down by one.
  OPGEN_INLINE void insert(V x, Int position) {
    using namespace detail;
    constexpr auto DOWN = step_before<false>;
    V above = x;
    Int above_at = position;
    Bool above_moves(false), above_empty(false);
#pragma GCC unroll 16
    for (int k = 0; k < VECTORS; ++k) {
      const V own = values[k];
      const Int own_at = positions[k];
      const Bool own_empty = empty[k], moves = beats(x, own) | own_empty;
      const Bool follows = mix<DOWN>(moves, above_moves);
      values[k] = where(moves, where(follows, mix<DOWN>(own, above), x), own);
      positions[k] = where(moves, where(follows, mix<DOWN>(own_at, above_at), position), own_at);
      empty[k] = mix<DOWN>(own_empty, above_empty);
      above = own, above_at = own_at, above_moves = moves, above_empty = own_empty;
    }
  }
};

}  // namespace opgen

#endif
