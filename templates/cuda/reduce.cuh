// Combining the threads of a team, in a fixed order. Every thread of the block must take part.
#ifndef OPGEN_REDUCE_CUH
#define OPGEN_REDUCE_CUH

#include "opgen.cuh"

namespace opgen {

struct Sum {
  template <typename T> static OPGEN_INLINE T identity(T) { return T(0); }
  template <typename T> static OPGEN_INLINE T combine(T a, T b) { return a + b; }
};

struct Max {
  template <typename T> static OPGEN_INLINE T identity(T) { return T(-INF); }
  static OPGEN_INLINE Int identity(Int) { return INT_LOWEST; }
  template <typename T> static OPGEN_INLINE T combine(T a, T b) { return maximum(a, b); }
};

struct Min {
  template <typename T> static OPGEN_INLINE T identity(T) { return T(INF); }
  static OPGEN_INLINE Int identity(Int) { return INT_HIGHEST; }
  template <typename T> static OPGEN_INLINE T combine(T a, T b) { return minimum(a, b); }
};

// A thread's own share of a reduction: one value for each element of a pack.
template <typename Op, typename T, int N> struct Total {
  T part[N];

  OPGEN_INLINE Total() {
#pragma unroll
    for (int v = 0; v < N; ++v) part[v] = Op::identity(T());
  }

  OPGEN_INLINE void add(int v, T value, int count) {
    if (v < count) part[v] = Op::combine(part[v], value);
  }

  // One result for a team of blockDim.x threads, a power of two.
  OPGEN_INLINE T of_row() const {
    T value = part[0];
#pragma unroll
    for (int v = 1; v < N; ++v) value = Op::combine(value, part[v]);
    const unsigned team = blockDim.x, warps = team / 32;
    value = across_warp(value, team);
    if (warps > 1) {
      __shared__ T of_warp[32];
      const unsigned first = threadIdx.y * warps;
      if (threadIdx.x % 32 == 0) of_warp[first + threadIdx.x / 32] = value;
      __syncthreads();
      value = across_warp(of_warp[first + (threadIdx.x & (warps - 1))], warps);
      __syncthreads();
    }
    return value;
  }

  // One result for each element of the pack, for a team of blockDim.y threads.
  OPGEN_INLINE void of_columns() {
    __shared__ T of_thread[N][256];
    const unsigned me = threadIdx.y * blockDim.x + threadIdx.x;
    for (unsigned half = blockDim.y; half > 0; half /= 2) {
      if (threadIdx.y < half) {
#pragma unroll
        for (int v = 0; v < N; ++v) {
          if (half < blockDim.y) part[v] = Op::combine(part[v], of_thread[v][me + half * blockDim.x]);
          of_thread[v][me] = part[v];
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int v = 0; v < N; ++v) part[v] = of_thread[v][threadIdx.x];
    __syncthreads();
  }

 private:
  static OPGEN_INLINE T across_warp(T value, unsigned threads) {
#pragma unroll
    for (unsigned distance = 16; distance > 0; distance /= 2)
      if (distance < threads) value = Op::combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    return value;
  }
};

}  // namespace opgen

#endif
