// Turns a tile of an operand that is contiguous across a kernel's rows into one contiguous along
// them. Gathering its elements one by one would fetch each cache line many times.
#ifndef OPGEN_TRANSPOSE_H
#define OPGEN_TRANSPOSE_H

#include "tile.h"

namespace opgen {
namespace detail {

// Shuffles are cheapest within 16 bytes, so a wider register holds two squares side by side.
constexpr int SQUARES = OPGEN_VECTOR_BYTES > 16 ? 2 : 1;

// In each group of N lanes, alternates the elements of two vectors, starting at element FROM.
template <int N, int FROM> constexpr int zipped(int i) {
  return i / N * N + FROM + i % N / 2 + i % 2 * N * SQUARES;
}

template <typename Half> OPGEN_INLINE Vector<u64, 4> joined(Half a, Half b) {
#if defined(__AVX2__) && !defined(__clang__)
  return Vector<u64, 4>(__builtin_ia32_insert128i256(
      Vector<i64, 4>(__builtin_ia32_si256_si(Vector<i32, 4>(a))), Vector<i64, 2>(b), 1));
#else
  return Vector<u64, 4>{a[0], a[1], b[0], b[1]};
#endif
}

// Squares 16 bytes wide. Each round of zips rotates the bits of an element's position.
template <typename T> OPGEN_INLINE void transpose_block(T* to, i64 pitch, const T* from, i64 stride) {
  constexpr int N = 16 / sizeof(T);
  using Half = Vector<u64, 2>;
  using Row = Vector<Signed<sizeof(T)>, N * SQUARES>;
  Row rows[N], next[N];
#pragma GCC unroll 16
  for (int k = 0; k < N; ++k) {
    const Half first = read<Half>(from + k * stride);
    if constexpr (SQUARES == 1) rows[k] = bit_cast<Row>(first);
    else rows[k] = bit_cast<Row>(joined(first, read<Half>(from + (k + N) * stride)));
  }
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
#pragma GCC unroll 8
    for (int k = 0; k < N / 2; ++k) {
      next[2 * k] = shuffle<zipped<N, 0>>(rows[k], rows[k + N / 2]);
      next[2 * k + 1] = shuffle<zipped<N, N / 2>>(rows[k], rows[k + N / 2]);
    }
#pragma GCC unroll 16
    for (int k = 0; k < N; ++k) rows[k] = next[k];
  }
#pragma GCC unroll 16
  for (int k = 0; k < N; ++k) write(to + k * pitch, rows[k]);
}

// The processor does not foresee runs that are so short and so far apart. Each line is named by
// its last element, since a run may start anywhere in the one before.
template <int COUNT, typename T> OPGEN_INLINE void prefetch_lines(const T* first, i64 stride) {
#pragma GCC unroll 32
  for (int k = 0; k < COUNT; ++k) __builtin_prefetch(ahead(first, k * stride + 63 / sizeof(T)));
}

}  // namespace detail

// The distance between transposed rows: an odd number of cache lines, so that they don't alias.
template <typename T> OPGEN_INLINE i64 pitch(i64 run) {
  return i64(((run * sizeof(T) + 63) / 64 | 1) * 64 / sizeof(T));
}

// Element j of row i goes from from[j * stride + i] to result[i * pitch + j].
template <typename T>
inline const T* transpose(char* scratch, const T* from, i64 stride, i64 run, i64 rows) {
  constexpr i64 N = 16 / sizeof(T), WIDTH = N * detail::SQUARES;
  T* const to = reinterpret_cast<T*>(scratch);
  const i64 step = pitch<T>(run), whole_run = run / WIDTH * WIDTH, whole_rows = rows / N * N;
  for (i64 j = 0; j < whole_run; j += WIDTH)
    for (i64 i = 0; i < whole_rows; i += N) {
      const T* const block = from + j * stride + i;
      if (i * sizeof(T) % 64 == 0) detail::prefetch_lines<WIDTH>(ahead(block, WIDTH * stride), stride);
      detail::transpose_block(to + i * step + j, step, block, stride);
    }
  for (i64 j = 0; j < run; ++j)
    for (i64 i = j < whole_run ? whole_rows : 0; i < rows; ++i) to[i * step + j] = from[j * stride + i];
  return to;
}

}  // namespace opgen

#endif
