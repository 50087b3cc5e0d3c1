// The positions of a row's largest elements. Every thread of the block must take part.
#ifndef OPGEN_TOP_CUH
#define OPGEN_TOP_CUH

#include "pack.cuh"
#include "warp.cuh"

namespace opgen {

// Unsigned ints in the order of the values. NaN is above all the rest, and -0 equals 0.
OPGEN_INLINE unsigned long long rank_key(Int x) { return static_cast<unsigned long long>(x) ^ 1ull << 63; }

template <typename Real> OPGEN_INLINE Bits<Real> rank_key(Real x) {
  constexpr Bits<Real> SIGN = Bits<Real>(1) << (8 * sizeof(Real) - 1);
  const Bits<Real> size = bit_cast<Bits<Real>>(x) & ~SIGN;
  return x != x ? ~Bits<Real>(0) : x < Real(0) ? SIGN - size : SIGN + size;
}

// A team of SIZE threads along threadIdx.x, with BATCH packs each, finds the `count` largest. In
// each of its warps, thread n holds the n-th largest so far, so there are at least `count` of them.
template <typename T, typename Loops, int SIZE, int TEAMS, int BATCH> struct Top {
  using Index = typename Loops::Index;
  static constexpr int GROUP = SIZE < 32 ? SIZE : 32, GROUPS = SIZE / GROUP;
  static constexpr Index NOWHERE = Index(INT_HIGHEST >> (64 - 8 * sizeof(Index)));

  struct Entry {
    Bits<T> key;
    Index position;

    OPGEN_INLINE bool beats(const Entry& other) const {
      return (key > other.key) | ((key == other.key) & (position < other.position));
    }
    OPGEN_INLINE Entry of_lane(int lane) const {
      return {__shfl_sync(WARP, key, lane), __shfl_sync(WARP, position, lane)};
    }
  };

  int count;
  Entry own = {0, NOWHERE}, batch[BATCH * Loops::PACK];

  OPGEN_INLINE explicit Top(long long count) : count(int(count)) {}

  template <typename Spot> OPGEN_INLINE void put(int s, int v, const Spot& spot, T x) {
    batch[s * Loops::PACK + v] = spot.has(v) ? Entry{rank_key(x), spot.lane + v} : Entry{0, NOWHERE};
  }

  OPGEN_INLINE void run() { take(batch); }

  template <typename P> OPGEN_INLINE void write(P* p, long long stride, bool exists) {
    if constexpr (GROUPS > 1) {
      __shared__ Entry posted[TEAMS][GROUPS][GROUP];
      posted[threadIdx.y][threadIdx.x / GROUP][member()] = own;
      __syncthreads();
      if (threadIdx.x >= GROUP) return;
      Entry others[GROUPS - 1];
#pragma unroll
      for (int g = 1; g < GROUPS; ++g) others[g - 1] = posted[threadIdx.y][g][member()];
      take(others);
    }
    if (exists && member() < count) store_one(p + member() * stride, Int(own.position));
  }

 private:
  static OPGEN_INLINE int member() { return threadIdx.x % GROUP; }

  // In each round, the best of all that is left goes into the list, until none is good enough.
  template <int N> OPGEN_INLINE void take(Entry (&entries)[N]) {
    const int lane = lane_in_warp(), last = lane - member() + count - 1;
    for (;;) {
      Entry best = entries[0];
#pragma unroll
      for (int n = 1; n < N; ++n)
        if (entries[n].beats(best)) best = entries[n];
      if (!__ballot_sync(WARP, best.beats(own.of_lane(last)))) return;
#pragma unroll
      for (int distance = 1; distance < GROUP; distance *= 2) {
        const Entry other = best.of_lane(lane ^ distance);
        if (other.beats(best)) best = other;
      }
      const Entry above = own.of_lane(lane - (member() > 0));
      if (best.beats(own)) own = member() && best.beats(above) ? above : best;
#pragma unroll
      for (int n = 0; n < N; ++n)
        if (entries[n].position == best.position) entries[n] = {0, NOWHERE};
    }
  }
};

}  // namespace opgen

#endif
