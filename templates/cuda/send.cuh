// A scatter that adds, with no atomics. Each slot has one owner, which looks through all the
// indices and adds what is sent to its own slots, in the order of the indices.
#ifndef OPGEN_SEND_CUH
#define OPGEN_SEND_CUH

#include "lookup.cuh"
#include "warp.cuh"

namespace opgen {

struct Owner {
  unsigned number, count;

  // Slots are dealt out by Fibonacci hashing, so that no stride of the indices leaves owners idle.
  OPGEN_INLINE bool has(Int slot) const { return __umulhi(unsigned(slot) * 0x9e3779b9u, count) == number; }

  // A pack that no other thread adds to.
  template <typename T, typename V, int N, typename Spot>
  static OPGEN_INLINE void add(T* p, const Reach& slot, V (&x)[N], const Spot& spot) {
    const auto before = slot.load(p, spot);
#pragma unroll
    for (int v = 0; v < N; ++v) x[v] = plus(before.template get<V>(v), x[v]);
    slot.store(p, x, spot);
  }

  // One element from each thread of a warp. The first of those that meet in a slot adds for all.
  template <typename T, typename V> static OPGEN_INLINE void add_one(T* p, Reach slot, V x) {
    const unsigned sending = __ballot_sync(WARP, slot.inside), meeting = equal_lanes(slot.offset) & sending;
    slot.inside = slot.inside && lowest_lane(meeting) == lane_in_warp();
    V total = plus(slot.load_one<V>(p), x);
    for (unsigned left = slot.inside ? meeting & (meeting - 1) : 0; __ballot_sync(WARP, left); left &= left - 1) {
      const V next = __shfl_sync(WARP, x, left ? lowest_lane(left) : 0);
      if (left) total = plus(total, next);
    }
    slot.store_one(p, total);
    __syncwarp();  // Another thread may be the next to read the slot.
  }
};

}  // namespace opgen

#endif
