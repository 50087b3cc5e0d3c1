// What a thread holds on chip between the passes over its row.
#ifndef OPGEN_HELD_CUH
#define OPGEN_HELD_CUH

#include "pack.cuh"

namespace opgen {

// STEPS packs of N elements. The first SHARED are in shared memory, where the block's THREADS lie
// side by side, and the rest are in registers. No thread reads another's, so it needs no barrier.
template <typename T, int N, int STEPS, int SHARED = 0, int THREADS = 0> struct Held {
  using P = Pack<T, N>;
  static constexpr int VECTORS = P::WORDS / 4;

  uint4* shared;
  P own[STEPS];

  OPGEN_INLINE void put(int s, const P& pack) {
    if (s >= SHARED) own[s] = pack;
#pragma unroll
    for (int k = 0; k < (s < SHARED ? VECTORS : 0); ++k) shared[(s * VECTORS + k) * THREADS] = pack.four(4 * k);
  }

  template <typename V> OPGEN_INLINE void put(int s, const V (&x)[N]) { put(s, pack_of<T>(x)); }

  OPGEN_INLINE P get(int s) const {
    P pack = s < SHARED ? P{} : own[s];
#pragma unroll
    for (int k = 0; k < (s < SHARED ? VECTORS : 0); ++k) pack.put_four(4 * k, shared[(s * VECTORS + k) * THREADS]);
#pragma unroll
    for (int k = 0; k < P::WORDS; ++k) pack.word[k] = opaque(pack.word[k]);
    return pack;
  }
};

}  // namespace opgen

#endif
