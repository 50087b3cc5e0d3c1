// The random stream. Draw i is word i % 4 of Philox4x32-10, with counter (i / 4, k, 0) and the
// seed as key, scaled from its upper 24 bits to [0, 1).
#ifndef OPGEN_PHILOX_H
#define OPGEN_PHILOX_H

#include "memory.h"

namespace opgen {
namespace detail {

// A block's words lie in the low halves of 64-bit lanes, where the multiplier wants them.
// The high halves hold leftovers that nothing reads.
constexpr int BLOCKS = OPGEN_VECTOR_BYTES / 8;
using Pairs = Vector<u64, BLOCKS>;
using Draws = Vector<u32, 2 * BLOCKS>;

// Independent vectors of blocks, to hide the multiplier's latency.
constexpr int IN_FLIGHT = 4;

OPGEN_INLINE u64 multiply_low(u64 a, u32 factor) { return u64(u32(a)) * factor; }

OPGEN_INLINE Pairs multiply_low(Pairs a, u32 factor) {
  [[maybe_unused]] Pairs b = Pairs{} + factor;
  using Ints [[maybe_unused]] = Vector<i32, 2 * BLOCKS>;
#if defined(OPGEN_AVX512) && !defined(__clang__)
  return Pairs(__builtin_ia32_pmuludq512_mask(Ints(a), Ints(b), Vector<i64, 8>{}, 0xff));
#elif defined(OPGEN_AVX2)
  return Pairs(__builtin_ia32_pmuludq256(Ints(a), Ints(b)));
#elif defined(OPGEN_SSE2)
  return Pairs(__builtin_ia32_pmuludq128(Ints(a), Ints(b)));
#elif defined(OPGEN_NEON)
  using Lows = Vector<u32, 2>;
  __asm__("umull %0.2d, %1.2s, %2.2s" : "=w"(a) : "w"(__builtin_convertvector(a, Lows)), "w"(Lows{} + factor));
  return a;
#else
  return (a & 0xffffffff) * b;
#endif
}

// T is u64 for one block, Pairs for a vector of them.
template <typename T> struct Block {
  T word[4];
};

template <typename T> struct Philox {
  T keys[10][2];
  T draw_number;

  OPGEN_INLINE Philox(u64 seed, u32 k) : draw_number(T{} + k) {
    T low = T{} + seed, high = low >> 32;
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {
      keys[round][0] = low;
      keys[round][1] = high;
      low += 0x9E3779B9;
      high += 0xBB67AE85;
    }
  }

  template <int N> OPGEN_INLINE void generate(const T (&counters)[N], Block<T> (&blocks)[N]) const {
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) blocks[i] = {{counters[i], counters[i] >> 32, draw_number, T{}}};
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {
#pragma GCC unroll 4
      for (int i = 0; i < N; ++i) {
        const T* word = blocks[i].word;
        T first = multiply_low(word[0], 0xD2511F53), second = multiply_low(word[2], 0xCD9E8D57);
        blocks[i] = {{(second >> 32) ^ (word[1] ^ keys[round][0]), second,
                      (first >> 32) ^ (word[3] ^ keys[round][1]), first}};
      }
    }
  }
};

OPGEN_INLINE Block<u64> one_block(u64 seed, u32 k, u64 counter) {
  Block<u64> blocks[1];
  Philox<u64>(seed, k).generate({counter}, blocks);
  return blocks[0];
}

OPGEN_INLINE Scalar to_uniform(u64 word) { return Scalar(i32(u32(word) >> 8)) * Scalar(0x1p-24); }

OPGEN_INLINE void write_uniform(Scalar* out, Draws words) {
  using Result = Vector<Scalar, 2 * BLOCKS>;
  write(out, __builtin_convertvector(Vector<i32, 2 * BLOCKS>(words >> 8), Result) * 0x1p-24f);
}

// Shuffles stay within 16 bytes, where they are cheapest: two words of a, then two of b.
template <int WORD> constexpr int pair_lanes(int i) {
  return i / 4 * 4 + i % 2 * 2 + WORD + i / 2 % 2 * 2 * BLOCKS;
}

template <int WORD = 0, typename T> OPGEN_INLINE Draws merge(T a, T b) {
  return shuffle<pair_lanes<WORD>>(Draws(a), Draws(b));
}

// Counters are dealt to lanes in whichever order makes the merged words come out in sequence.
template <int... I> OPGEN_INLINE Pairs order_for_blocks(Indices<I...>) {
  return Pairs{I / 2 + I % 2 * BLOCKS / 2 ...};
}

template <int... I> OPGEN_INLINE Pairs order_for_words(u64 step, Indices<I...>) {
  return Pairs{(I / 2 * 4 + I % 2) * step...};
}

OPGEN_INLINE Pairs choose_word(const Block<Pairs>& block, Pairs index) {
  Pairs odd = -(index & 1), upper = -(index >> 1 & 1);
  const Pairs* word = block.word;
  Pairs first = word[0] ^ ((word[0] ^ word[1]) & odd), last = word[2] ^ ((word[2] ^ word[3]) & odd);
  return first ^ ((first ^ last) & upper);
}

// Templates, so that a kernel that draws nothing spends no time on compiling them.
template <typename T>
__attribute__((noinline)) static void fill_consecutive(T* out, u64 seed, u32 k, u64 first,
                                                       int count) {
  if (int skipped = first % 4) {
    Block<u64> block = one_block(seed, k, first / 4);
    for (int w = skipped; w < 4; ++w) *out++ = to_uniform(block.word[w]);
    count -= 4 - skipped;
  }
  const Philox<Pairs> philox(seed, k);
  Pairs next = order_for_blocks(Count<BLOCKS>()) + (first + 3) / 4;
  for (T* end = out + count; out < end;) {
    Pairs counters[IN_FLIGHT];
    Block<Pairs> blocks[IN_FLIGHT];
#pragma GCC unroll 4
    for (int i = 0; i < IN_FLIGHT; ++i, next += BLOCKS) counters[i] = next;
    philox.generate(counters, blocks);
#pragma GCC unroll 4
    for (int i = 0; i < IN_FLIGHT; ++i, out += 4 * BLOCKS) {
      const Pairs* word = blocks[i].word;
      Draws front = merge(word[0], word[1]), back = merge(word[2], word[3]);
      write_uniform(out, merge<0>(front, back));
      write_uniform(out + 2 * BLOCKS, merge<1>(front, back));
    }
  }
}

// One block for each j. With PLANES all its words are written, else the one that was asked for.
template <bool PLANES, typename T>
__attribute__((noinline)) static void fill_strided(T* out, i64 plane_stride, u64 seed, u32 k,
                                                   u64 first, u64 stride, int count) {
  const Philox<Pairs> philox(seed, k);
  Pairs next = order_for_words(stride, Count<BLOCKS>()) + first;
  for (T* end = out + count; out < end;) {
    Pairs places[IN_FLIGHT], counters[IN_FLIGHT];
    Block<Pairs> blocks[IN_FLIGHT];
#pragma GCC unroll 2
    for (int i = 0; i < IN_FLIGHT; i += 2, next += 2 * BLOCKS * stride) {
      places[i] = next, places[i + 1] = next + 2 * stride;
      counters[i] = places[i] >> 2, counters[i + 1] = places[i + 1] >> 2;
    }
    philox.generate(counters, blocks);
#pragma GCC unroll 2
    for (int i = 0; i < IN_FLIGHT; i += 2, out += 2 * BLOCKS) {
      const Block<Pairs>&front = blocks[i], &back = blocks[i + 1];
      if constexpr (PLANES) {
#pragma GCC unroll 4
        for (int w = 0; w < 4; ++w) write_uniform(out + w * plane_stride, merge(front.word[w], back.word[w]));
      } else {
        write_uniform(out, merge(choose_word(front, places[i]), choose_word(back, places[i + 1])));
      }
    }
  }
}

}  // namespace detail

// The fills may write this many elements past `count`, in each plane.
constexpr int UNIFORM_SLACK = 4 * detail::BLOCKS * detail::IN_FLIGHT;

// out[j] is draw first + j * stride.
OPGEN_INLINE void fill_uniform(Scalar* out, u64 seed, u32 k, i64 first, i64 stride, int count) {
  if (stride == 1) detail::fill_consecutive(out, seed, k, first, count);
  else detail::fill_strided<false>(out, 0, seed, k, first, stride, count);
}

// out[w * plane_stride + j] is draw first + w + j * stride, for w < 4.
// `first` and `stride` are multiples of 4.
OPGEN_INLINE void fill_uniform_planes(Scalar* out, i64 plane_stride, u64 seed, u32 k, i64 first,
                                      i64 stride, int count) {
  detail::fill_strided<true>(out, plane_stride, seed, k, first, stride, count);
}

}  // namespace opgen

#endif
