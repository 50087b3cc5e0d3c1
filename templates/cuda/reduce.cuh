// Combining the threads of a team, in a fixed order. Every thread of the block must take part.
#ifndef OPGEN_REDUCE_CUH
#define OPGEN_REDUCE_CUH

#include "opgen.cuh"

namespace opgen {

struct Sum {
  template <typename T> static OPGEN_INLINE T identity(T) { return T(0); }
  template <typename T> static OPGEN_INLINE T combine(T a, T b) { return a + b; }
  static OPGEN_INLINE Int combine(Int a, Int b) { return Int(0ull + a + b); }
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

// A thread's own share of a reduction along a row.
template <typename Op, typename T> struct RowTotal {
  T value = Op::identity(T());

  template <int N, typename Spot> OPGEN_INLINE void add(const T (&terms)[N], const Spot& spot) {
    T part = in_pairs<N>(terms, ~0u);
    if (!spot.is_full()) part = Spot::WHOLE ? Op::identity(T()) : in_pairs<N>(terms, spot.present());
    value = Op::combine(value, part);
  }

 private:
  // Of those of N terms whose bit is set.
  template <int N> static OPGEN_INLINE T in_pairs(const T* terms, unsigned present) {
    if constexpr (N == 1) return present & 1 ? *terms : Op::identity(T());
    else return Op::combine(in_pairs<N / 2>(terms, present), in_pairs<N / 2>(terms + N / 2, present >> N / 2));
  }
};

// Its share of N reductions, down the columns of a pack.
template <typename Op, typename T, int N> struct ColumnTotals {
  T value[N];

  OPGEN_INLINE ColumnTotals() {
#pragma unroll
    for (int v = 0; v < N; ++v) value[v] = Op::identity(T());
  }

  template <typename Spot> OPGEN_INLINE void add(const T (&terms)[N], const Spot& spot) {
#pragma unroll
    for (int v = 0; v < N; ++v)
      if (spot.exists()) value[v] = Op::combine(value[v], terms[v]);
  }
};

// Combines the threads of a warp that lie FROM, 2 * FROM, ... and less than TO apart.
template <typename Op, int FROM, int TO, typename T> OPGEN_INLINE T across_warp(T value) {
#pragma unroll
  for (int distance = FROM; distance < TO && distance < 32; distance *= 2)
    value = Op::combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
}

// A block's shared memory for reductions of any type. However many they are, they use this one.
// Another `User` has memory of its own.
template <int BYTES, typename User = void> OPGEN_INLINE void* scratch() {
  __shared__ uint4 memory[(BYTES + 15) / 16];
  return memory;
}

// TEAMS of SIZE threads along threadIdx.x, each with a row. Up to TOGETHER totals share a barrier.
template <int SIZE, int TEAMS, int TOGETHER> struct RowTeams {
  static constexpr int WARPS = SIZE / 32, PARTS = WARPS * TEAMS, HALF = TOGETHER * PARTS;
  // Reductions take turns at two halves of the memory, so that one barrier is enough for each.
  int turn = 0;

  // Each thread's share becomes the total of its team.
  template <typename... Op, typename... T> OPGEN_INLINE void combine(RowTotal<Op, T>&... totals) {
    ((totals.value = across_warp<Op, 1, SIZE>(totals.value)), ...);
    if constexpr (WARPS > 1) {
      double* const parts = static_cast<double*>(scratch<2 * HALF * 8>()) + turn + threadIdx.y * WARPS;
      turn ^= HALF;
      int written = 0, read = 0;
      if (threadIdx.x % 32 == 0)
        ((reinterpret_cast<T*>(parts + PARTS * written++)[threadIdx.x / 32] = totals.value), ...);
      __syncthreads();
      ((totals.value = reinterpret_cast<T*>(parts + PARTS * read++)[threadIdx.x % WARPS]), ...);
      ((totals.value = across_warp<Op, 1, WARPS>(totals.value)), ...);
    }
  }
};

// WIDTH teams of SIZE threads along threadIdx.y, each with a pack of N columns. No value that they
// combine is wider than WIDEST bytes.
template <int WIDTH, int SIZE, int N, int WIDEST> struct ColumnTeams {
  static constexpr int THREADS = WIDTH * SIZE, COLUMNS = WIDTH * N;
  static constexpr int GROUP = WIDTH < 32 ? 32 : WIDTH;  // threads that shuffles leave with one set
  static constexpr int GROUPS = THREADS / GROUP;

  template <typename Op, typename T> static OPGEN_INLINE void combine(T (&value)[N]) {
#pragma unroll
    for (int v = 0; v < N; ++v) value[v] = across_warp<Op, WIDTH, THREADS>(value[v]);
    if constexpr (GROUPS > 1) {
      // The results have a place of their own, which the next reduction's parts leave alone.
      char* const memory = static_cast<char*>(scratch<(GROUPS + 1) * COLUMNS * WIDEST>());
      T* const results = reinterpret_cast<T*>(memory);
      T* const parts = reinterpret_cast<T*>(memory + COLUMNS * WIDEST);
      const int me = threadIdx.y * WIDTH + threadIdx.x;
      if (me % GROUP < WIDTH) {
#pragma unroll
        for (int v = 0; v < N; ++v) parts[me / GROUP * COLUMNS + v * WIDTH + threadIdx.x] = value[v];
      }
      __syncthreads();
#pragma unroll
      for (int first = 0; first < COLUMNS; first += THREADS) {
        if (first + me >= COLUMNS) break;
        T total = parts[first + me];
#pragma unroll
        for (int group = 1; group < GROUPS; ++group)
          total = Op::combine(total, parts[group * COLUMNS + first + me]);
        results[first + me] = total;
      }
      __syncthreads();
#pragma unroll
      for (int v = 0; v < N; ++v) value[v] = results[v * WIDTH + threadIdx.x];
    }
  }
};

}  // namespace opgen

#endif
