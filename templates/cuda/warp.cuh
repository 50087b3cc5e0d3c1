// What scans, rankings and scatters share. All the threads of a warp must call these together.
#ifndef OPGEN_WARP_CUH
#define OPGEN_WARP_CUH

#include "opgen.cuh"

namespace opgen {

constexpr unsigned WARP = 0xffffffffu;

OPGEN_INLINE int lane_in_warp() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }
OPGEN_INLINE int lowest_lane(unsigned lanes) { return __ffs(int(lanes)) - 1; }

// The lanes that have this thread's value.
OPGEN_INLINE unsigned equal_lanes(unsigned long long value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(__shfl_sync(WARP, value, lane) == value) << lane;
  return lanes;
#else
  return __match_any_sync(WARP, value);
#endif
}

// Ints wrap around.
template <typename T> OPGEN_INLINE T plus(T a, T b) { return a + b; }
OPGEN_INLINE Int plus(Int a, Int b) { return Int(0ull + a + b); }
template <typename T> OPGEN_INLINE T times(T a, T b) { return a * b; }
OPGEN_INLINE Int times(Int a, Int b) { return Int((0ull + a) * b); }

}  // namespace opgen

#endif
