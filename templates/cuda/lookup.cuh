// Reads and writes at positions that may lie outside an array. No address is used unless its
// positions have been checked, and they are all computed modulo 2^64, so no index can get past that.
#ifndef OPGEN_LOOKUP_CUH
#define OPGEN_LOOKUP_CUH

#include "pack.cuh"

namespace opgen {

using Wrapping = unsigned long long;

// A run that goes along an axis, of which the lanes [low, high) are on it.
template <typename Index> struct Window {
  Int offset;
  Index low, high;

  // A pack is cut from the aligned vectors that it lies in. Where the kernel's packs are whole, so
  // is the axis, and each vector is either on it or off it.
  template <typename T, typename Spot> OPGEN_INLINE Pack<T, Spot::PACK> load(const T* p, const Spot& spot) const {
    using P = Pack<T, Spot::PACK>;
    constexpr int WORDS = P::WORDS < 4 ? P::WORDS : 4, N = WORDS * 4 / P::SIZE;  // of a vector
    const T* const run = p + offset;
    const int skip = int(reinterpret_cast<size_t>(run) / P::SIZE + (Spot::WHOLE ? 0 : spot.lane)) & (N - 1);
    unsigned word[P::WORDS + WORDS];
#pragma unroll
    for (int n = 0; n <= Spot::PACK / N; ++n) {
      const bool wanted = spot.exists() & (n < Spot::PACK / N || skip);
      const auto part = vector<N, Spot::WHOLE>(run, spot.lane - skip + n * N, wanted);
#pragma unroll
      for (int k = 0; k < WORDS; ++k) word[n * WORDS + k] = part.word[k];
    }
    if constexpr (WORDS > 2) drop<2>(word, skip * P::SIZE & 8);
    if constexpr (WORDS > 1 && P::SIZE < 8) drop<1>(word, skip * P::SIZE & 4);
    P pack;
#pragma unroll
    for (int k = 0; k < P::WORDS; ++k)
      pack.word[k] = P::SIZE < 4 ? __funnelshift_r(word[k], word[k + 1], skip * P::SIZE * 8) : word[k];
    return pack;
  }

 private:
  template <int N, bool WHOLE, typename T> OPGEN_INLINE Pack<T, N> vector(const T* run, Index lane, bool wanted) const {
    if (wanted & (lane >= low) & (lane <= high - N)) return load_aligned<N>(run + lane);
    Pack<T, N> part = {};
#pragma unroll
    for (int v = 0; v < (WHOLE ? 0 : N); ++v)
      if (wanted & (lane + v >= low) & (lane + v < high)) part.put(v, reinterpret_cast<const Bits<T>*>(run)[lane + v]);
    return part;
  }

  // The first few words, if so.
  template <int FEW, int N> static OPGEN_INLINE void drop(unsigned (&word)[N], bool so) {
#pragma unroll
    for (int k = 0; k < N - FEW; ++k) word[k] = where(so, opaque(word[k + FEW]), word[k]);
  }
};

// An element's offset in its array, and whether it is inside that on every axis so far.
struct Reach {
  Wrapping offset;
  bool inside;

  OPGEN_INLINE Reach(Int offset, bool inside) : offset(offset), inside(inside) {}

  // An index moves it `by` elements from `position`, along one more axis.
  OPGEN_INLINE Reach at(Wrapping position, Int by, Int size, Int stride) const {
    return {Int(offset + Wrapping(by) * stride), bool(inside & (position + by < Wrapping(size)))};
  }

  // The same for the start of a run, along an axis whose elements are neighbours.
  template <typename Index> OPGEN_INLINE Window<Index> sliding(Wrapping position, Int by, Int size) const {
    constexpr Int FAR = sizeof(Index) == 4 ? 0x7fffffff : Int(1) << 40, BEFORE = 64;  // than any lane
    const bool near = inside & (Int(position + by) > -FAR) & (Int(position + by) < size);
    const Int start = where(near, Int(position + by), 0);
    return {where(near, Int(offset + by), 0), Index(max(-start, -BEFORE)), where(near, Index(min(size - start, FAR)), 0)};
  }

  template <typename V, typename T> OPGEN_INLINE V load_one(const T* p) const {
    return Storage<T>::template decode<V>(inside ? reinterpret_cast<const Bits<T>*>(p)[Int(offset)] : 0);
  }

  template <typename T, typename V> OPGEN_INLINE void store_one(T* p, V x) const {
    if (inside) opgen::store_one(p + Int(offset), x);
  }

  // Where all of a pack is inside, or none of it.

  template <typename T, typename Spot> OPGEN_INLINE Pack<T, Spot::PACK> load(const T* p, const Spot& spot) const {
    return inside ? opgen::load(p + Int(offset), spot) : Pack<T, Spot::PACK>{};
  }

  template <typename T, typename Spot>
  OPGEN_INLINE Pack<T, Spot::PACK> gather(const T* p, typename Spot::Index stride, const Spot& spot) const {
    return inside ? opgen::gather(p + Int(offset), stride, spot) : Pack<T, Spot::PACK>{};
  }

  template <typename T, typename V, int N, typename Spot>
  OPGEN_INLINE void store(T* p, const V (&x)[N], const Spot& spot) const {
    if (inside) opgen::store(p + Int(offset), x, spot);
  }
};

}  // namespace opgen

#endif
