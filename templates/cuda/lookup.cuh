// Reads and writes at positions that may lie outside an array. No address is formed unless its
// positions have been checked, and they are all computed modulo 2^64, so no index can get past that.
#ifndef OPGEN_LOOKUP_CUH
#define OPGEN_LOOKUP_CUH

#include "pack.cuh"

namespace opgen {

using Wrapping = unsigned long long;

// A pack whose first element is at `start` on an axis of `size` elements, and goes along it.
struct Window {
  Wrapping offset;
  Int start, size;

  OPGEN_INLINE bool has(int v) const { return Wrapping(start) + v < Wrapping(size); }

  // Away from the axis's ends, it is cut from the aligned vectors that it lies in.
  template <typename T, typename Spot> OPGEN_INLINE Pack<T, Spot::PACK> load(const T* p, const Spot&) const {
    using P = Pack<T, Spot::PACK>;
    constexpr int WORDS = P::WORDS < 4 ? P::WORDS : 4, EXTRA = WORDS * 4 / P::SIZE;  // in a vector
    const int skip = int((reinterpret_cast<size_t>(p) / P::SIZE + offset) % EXTRA);
    P pack = {};
    if (start < skip || start > size + skip - Spot::PACK - (skip ? EXTRA : 0)) {
#pragma unroll
      for (int v = 0; v < Spot::PACK; ++v)
        if (has(v)) pack.put(v, reinterpret_cast<const Bits<T>*>(p)[Int(offset + v)]);
      return pack;
    }
    const T* const aligned = p + Int(offset - skip);
    pack = load_aligned<Spot::PACK>(aligned);
    if (!skip) return pack;
    const auto next = load_aligned<EXTRA>(aligned + Spot::PACK);
    unsigned word[P::WORDS + WORDS];
#pragma unroll
    for (int k = 0; k < P::WORDS + WORDS; ++k) word[k] = k < P::WORDS ? pack.word[k] : next.word[k - P::WORDS];
#pragma unroll
    for (int by = WORDS / 2; by > 0 && 4 * by >= P::SIZE; by /= 2) {
#pragma unroll
      for (int k = 0; k + by < P::WORDS + WORDS; ++k) word[k] = skip * P::SIZE & 4 * by ? word[k + by] : word[k];
    }
#pragma unroll
    for (int k = 0; k < P::WORDS; ++k)
      pack.word[k] = P::SIZE < 4 ? __funnelshift_r(word[k], word[k + 1], skip * P::SIZE * 8) : word[k];
    return pack;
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

  OPGEN_INLINE Window sliding(Wrapping position, Int by, Int size, Int stride) const {
    return {offset + Wrapping(by) * stride, inside ? Int(position + by) : size, size};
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
