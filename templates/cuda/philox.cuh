// The random stream: element i of a draw is word i % 4 of Philox4x32-10 at counter i / 4.
#ifndef OPGEN_PHILOX_CUH
#define OPGEN_PHILOX_CUH

#include "opgen.cuh"

namespace opgen {

OPGEN_INLINE uint4 philox(uint4 counter, unsigned key_low, unsigned key_high) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const unsigned long long even = 0xD2511F53ull * counter.x, odd = 0xCD9E8D57ull * counter.z;
    counter = make_uint4(unsigned(odd >> 32) ^ counter.y ^ key_low, unsigned(odd),
                         unsigned(even >> 32) ^ counter.w ^ key_high, unsigned(even));
    key_low += 0x9E3779B9u, key_high += 0xBB67AE85u;
  }
  return counter;
}

template <typename Real> struct Draws {
  unsigned long long seed;
  unsigned number;

  OPGEN_INLINE Real one(long long element) const { return pick(words(element), element & 3); }

  // One Philox call for every four elements, and one more if the first is not a call's first word.
  template <int N> OPGEN_INLINE void consecutive(long long first, Real (&u)[N]) const {
    const int skipped = first & 3;
    uint4 now = words(first);
#pragma unroll
    for (int v = 0; v < N; v += 4) {
      uint4 next = now;
      if (skipped != 0 || v + 4 < N) next = words(first + v + 4);
      if (skipped & 1) now = make_uint4(now.y, now.z, now.w, next.x);
      if (skipped == 2) now = make_uint4(now.z, now.w, next.x, next.y);
      if (skipped == 3) now = make_uint4(now.z, now.w, next.y, next.z);
#pragma unroll
      for (int word = 0; word < 4; ++word) u[v + word] = pick(now, word);
      now = next;
    }
  }

  template <int N> OPGEN_INLINE void spaced(long long first, long long stride, Real (&u)[N]) const {
#pragma unroll
    for (int v = 0; v < N; ++v) u[v] = one(first + v * stride);
  }

 private:
  OPGEN_INLINE uint4 words(long long element) const {
    const unsigned long long call = static_cast<unsigned long long>(element) / 4;
    const uint4 counter = make_uint4(unsigned(call), unsigned(call >> 32), number, 0);
    return philox(counter, unsigned(seed), unsigned(seed >> 32));
  }

  static OPGEN_INLINE Real pick(uint4 words, int word) {
    const unsigned bits = word == 0 ? words.x : word == 1 ? words.y : word == 2 ? words.z : words.w;
    return Real(bits >> 8) * Real(0x1p-24);
  }
};

}  // namespace opgen

#endif
