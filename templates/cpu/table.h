// Constant tables. A small one is held in registers and permuted, and a large one is read by lane.
#ifndef OPGEN_TABLE_H
#define OPGEN_TABLE_H

#include "memory.h"
#include "simd.h"

namespace opgen {

template <typename T, int N> struct Table {
  static constexpr int SIZE = N;
  T entries[N];
};

namespace detail {

#if defined(OPGEN_AVX512) || (defined(OPGEN_AVX2) && OPGEN_REAL_BITS == 32)
constexpr int MOST_PERMUTED = 4 * LANES;
#else
constexpr int MOST_PERMUTED = 0;
#endif

// A power of two, so that masking a position keeps it inside.
constexpr int padded_size(int n) { return n <= LANES ? LANES : 2 * padded_size((n + 1) / 2); }

// A table as lanes hold it. For ints, those are the bits from SHIFT on.
template <typename To, int SHIFT = 0, typename T, int N>
constexpr Table<To, padded_size(N)> as_lanes(const Table<T, N>& given) {
  Table<To, padded_size(N)> table = {};
  for (int i = 0; i < N; ++i) {
    if constexpr (SAME<T, double>) table.entries[i] = To(given.entries[i]);
    else table.entries[i] = To(given.entries[i] >> SHIFT);
  }
  return table;
}

template <int N> constexpr bool all_within(const Table<i64, N>& table, i64 low, i64 high) {
  for (i64 entry : table.entries)
    if (entry < low || entry > high) return false;
  return true;
}

template <int... I> OPGEN_INLINE Words read_entries(const void* table, Words at, Indices<I...>) {
  return Words{read<Word>(table, at[I] * sizeof(Word))...};
}

// Entry `at % SIZE` for each lane.
template <int SIZE> OPGEN_INLINE Words pick(const void* table, Words at) {
  if constexpr (SIZE > MOST_PERMUTED) {
    return read_entries(table, at & (SIZE - 1), Count<LANES>());
  } else if constexpr (SIZE > LANES) {
    const Mask upper = Mask(at << (OPGEN_REAL_BITS - __builtin_ctz(SIZE)));
    const Words second = pick<SIZE / 2>(static_cast<const Word*>(table) + SIZE / 2, at);
    return Words(select(upper, Floats(second), Floats(pick<SIZE / 2>(table, at))));
  } else {
#if !defined(__clang__)
    return __builtin_shuffle(read<Words>(table), at);
#elif defined(OPGEN_AVX512) && OPGEN_REAL_BITS == 32
    return Words(__builtin_ia32_permvarsi512(read<Mask>(table), Mask(at)));
#elif defined(OPGEN_AVX512)
    return Words(__builtin_ia32_permvardi512(read<Mask>(table), Mask(at)));
#elif defined(OPGEN_AVX2) && OPGEN_REAL_BITS == 32
    return Words(__builtin_ia32_permvarsi256(read<Mask>(table), Mask(at)));
#endif
  }
}

OPGEN_INLINE Real fill_of(Real) { return Real(NOT_A_NUMBER); }
OPGEN_INLINE Int fill_of(Int) { return Int(0); }

// Being static, these keep their tables apart from those of a namesake in another library.
template <typename Entries> static OPGEN_INLINE Real entry_at(Real, Words at, Entries entries) {
  static constexpr auto table = as_lanes<Scalar>(entries());
  return from_bits(pick<table.SIZE>(table.entries, at));
}

template <typename Entries> static OPGEN_INLINE Int entry_at(Int, Words at, Entries entries) {
  static constexpr auto low = as_lanes<Word>(entries());
  const Words words = pick<low.SIZE>(low.entries, at);
#if OPGEN_REAL_BITS == 32
  constexpr bool IS_NARROW = all_within(entries(), -0x80000000LL, 0x7fffffff);
  static constexpr auto high = as_lanes<Word, 32>(entries());
  return Int(words, IS_NARROW ? Words(Mask(words) >> 31) : pick<high.SIZE>(high.entries, at));
#else
  return Int(words);
#endif
}

}  // namespace detail

// `entries` gives a Table. A negative position counts from the end, and one beyond gives NaN or 0.
template <typename V, typename Entries> static OPGEN_INLINE V lookup(Int at, Entries entries) {
  using namespace detail;
  constexpr int N = decltype(entries())::SIZE;
  const V fill = fill_of(V());
  const Words low = low_words(at);
  // Where the position has just been masked, the compiler drops this test.
  const Words excess = ((N & (N - 1)) ? Words(low >= N) : low & ~Word(N - 1)) | high_words(at);
  if (__builtin_expect(!any_lane(Mask(excess != 0)), 1)) return entry_at(fill, low, entries);
  const V found = entry_at(fill, low + (Words(Mask(low) < 0) & N), entries);
  return where((at >= Int(-N)) & (at < Int(N)), found, fill);
}

}  // namespace opgen

#endif
