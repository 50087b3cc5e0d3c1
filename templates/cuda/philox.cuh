// The random stream: element i of a draw is word i % 4 of Philox4x32-10 at counter i / 4.
#ifndef OPGEN_PHILOX_CUH
#define OPGEN_PHILOX_CUH

#include "opgen.cuh"

namespace opgen {

OPGEN_INLINE uint4 philox(uint4 counter, unsigned key_low, unsigned key_high) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    constexpr unsigned EVEN = 0xD2511F53u, ODD = 0xCD9E8D57u;
    counter = make_uint4(__umulhi(ODD, counter.z) ^ counter.y ^ key_low, ODD * counter.z,
                         __umulhi(EVEN, counter.x) ^ counter.w ^ key_high, EVEN * counter.x);
    key_low += 0x9E3779B9u, key_high += 0xBB67AE85u;
  }
  return counter;
}

template <typename Real> struct Draws {
  unsigned long long seed;
  unsigned number;

  OPGEN_INLINE Real one(long long element) const {
    const uint4 all = words(element);
    return to_uniform(element & 2 ? (element & 1 ? all.w : all.z) : (element & 1 ? all.y : all.x));
  }

  // One Philox call for every four elements, and one more if the first is not a call's first word.
  template <int N, typename Spot>
  OPGEN_INLINE void consecutive(long long first, Real (&u)[N], const Spot&) const {
    unsigned bits[N + 4];
#pragma unroll
    for (int v = 0; v < N; v += 4) spread(words(first + v), bits + v);
    if (const int skipped = Spot::WHOLE ? 0 : first & 3) {
      spread(words(first + N), bits + N);
#pragma unroll
      for (int v = 0; v < N; ++v)
        bits[v] = skipped == 1 ? bits[v + 1] : skipped == 2 ? bits[v + 2] : bits[v + 3];
    }
#pragma unroll
    for (int v = 0; v < N; ++v) u[v] = to_uniform(bits[v]);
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

  static OPGEN_INLINE void spread(uint4 words, unsigned* to) {
    to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
  }

  static OPGEN_INLINE Real to_uniform(unsigned bits) { return Real(bits >> 8) * Real(0x1p-24); }
};

}  // namespace opgen

#endif
