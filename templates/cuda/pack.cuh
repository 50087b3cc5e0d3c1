// Moving a pack of N neighbouring elements between memory and registers.
#ifndef OPGEN_PACK_CUH
#define OPGEN_PACK_CUH

#include "opgen.cuh"

namespace opgen {

template <typename To, typename From> OPGEN_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <int BYTES> struct UnsignedOf;
template <> struct UnsignedOf<1> { using Type = unsigned char; };
template <> struct UnsignedOf<2> { using Type = unsigned short; };
template <> struct UnsignedOf<4> { using Type = unsigned; };
template <> struct UnsignedOf<8> { using Type = unsigned long long; };
template <typename T> using Bits = typename UnsignedOf<sizeof(T)>::Type;

// From an element's bits to the value that a kernel computes with, and back.
template <typename T> struct Storage {
  template <typename V> static OPGEN_INLINE V decode(Bits<T> bits) { return V(bit_cast<T>(bits)); }
  template <typename V> static OPGEN_INLINE Bits<T> encode(V x) { return bit_cast<Bits<T>>(T(x)); }
};

template <> struct Storage<bool> {
  template <typename V> static OPGEN_INLINE V decode(unsigned char bits) { return V(bits != 0); }
  static OPGEN_INLINE unsigned char encode(bool x) { return x; }
};

template <> struct Storage<__half> {
  template <typename V> static OPGEN_INLINE V decode(unsigned short bits) {
    return V(__half2float(bit_cast<__half>(bits)));
  }
  template <typename V> static OPGEN_INLINE unsigned short encode(V x) {
    return bit_cast<unsigned short>(to_half(x));
  }
};

template <> struct Storage<__nv_bfloat16> {
  template <typename V> static OPGEN_INLINE V decode(unsigned short bits) {
    return V(__uint_as_float(unsigned(bits) << 16));
  }
  template <typename V> static OPGEN_INLINE unsigned short encode(V x) {
    return bit_cast<unsigned short>(to_bfloat16(x));
  }
};

// Elements stay packed in 32-bit words until they are used, so that nothing waits on one load
// before the next is issued.
template <typename T, int N> struct Pack {
  static constexpr int SIZE = sizeof(T), BYTES = N * SIZE, WORDS = BYTES / 4;
  unsigned word[WORDS];

  template <typename V> OPGEN_INLINE V get(int v) const {
    if constexpr (SIZE == 8)
      return Storage<T>::template decode<V>(Bits<T>(word[2 * v + 1]) << 32 | word[2 * v]);
    else
      return Storage<T>::template decode<V>(Bits<T>(word[v * SIZE / 4] >> v * SIZE % 4 * 8));
  }

  // Into a pack that starts as zeros.
  OPGEN_INLINE void put(int v, Bits<T> bits) {
    if constexpr (SIZE == 8) word[2 * v] = unsigned(bits), word[2 * v + 1] = unsigned(bits >> 32);
    else word[v * SIZE / 4] |= unsigned(bits) << v * SIZE % 4 * 8;
  }

  static OPGEN_INLINE bool moves_whole(const T* p, int count) {
    return count == N && reinterpret_cast<size_t>(p) % (BYTES < 16 ? BYTES : 16) == 0;
  }
};

template <int N, typename T, typename Index>
OPGEN_INLINE Pack<T, N> gather(const T* p, Index stride, int count) {
  Pack<T, N> pack = {};
#pragma unroll
  for (int v = 0; v < N; ++v)
    if (v < count) pack.put(v, reinterpret_cast<const Bits<T>*>(p)[v * stride]);
  return pack;
}

// 16 bytes at a time, where the pack is whole and aligned.
template <int N, typename T> OPGEN_INLINE Pack<T, N> load(const T* p, int count) {
  using P = Pack<T, N>;
  if (!P::moves_whole(p, count)) return gather<N>(p, 1, count);
  P pack;
  if constexpr (P::WORDS == 1) {
    pack.word[0] = *reinterpret_cast<const unsigned*>(p);
  } else if constexpr (P::WORDS == 2) {
    const uint2 both = *reinterpret_cast<const uint2*>(p);
    pack.word[0] = both.x, pack.word[1] = both.y;
  } else {
#pragma unroll
    for (int k = 0; k < P::WORDS; k += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(p)[k / 4];
      pack.word[k] = four.x, pack.word[k + 1] = four.y;
      pack.word[k + 2] = four.z, pack.word[k + 3] = four.w;
    }
  }
  return pack;
}

template <typename V, typename T> OPGEN_INLINE V load_one(const T* p, int count) {
  return count > 0 ? Storage<T>::template decode<V>(*reinterpret_cast<const Bits<T>*>(p)) : V(0);
}

template <typename T, typename V, int N> OPGEN_INLINE void encode(Pack<T, N>& pack, const V (&x)[N]) {
#pragma unroll
  for (int v = 0; v < N; ++v) pack.put(v, Storage<T>::encode(x[v]));
}

// One instruction rounds two floats.
template <int N> OPGEN_INLINE void encode(Pack<__half, N>& pack, const float (&x)[N]) {
#pragma unroll
  for (int v = 0; v < N; v += 2) pack.word[v / 2] = bit_cast<unsigned>(__floats2half2_rn(x[v], x[v + 1]));
}

template <int N> OPGEN_INLINE void encode(Pack<__nv_bfloat16, N>& pack, const float (&x)[N]) {
#pragma unroll
  for (int v = 0; v < N; v += 2)
    pack.word[v / 2] = bit_cast<unsigned>(__floats2bfloat162_rn(x[v], x[v + 1]));
}

template <typename T, typename V, int N, typename Index>
OPGEN_INLINE void scatter(T* p, Index stride, const V (&x)[N], int count) {
#pragma unroll
  for (int v = 0; v < N; ++v)
    if (v < count) reinterpret_cast<Bits<T>*>(p)[v * stride] = Storage<T>::encode(x[v]);
}

template <typename T, typename V, int N> OPGEN_INLINE void store(T* p, const V (&x)[N], int count) {
  using P = Pack<T, N>;
  if (!P::moves_whole(p, count)) return scatter(p, 1, x, count);
  P pack = {};
  encode(pack, x);
  const unsigned* word = pack.word;
  if constexpr (P::WORDS == 1) {
    *reinterpret_cast<unsigned*>(p) = word[0];
  } else if constexpr (P::WORDS == 2) {
    *reinterpret_cast<uint2*>(p) = make_uint2(word[0], word[1]);
  } else {
#pragma unroll
    for (int k = 0; k < P::WORDS; k += 4)
      reinterpret_cast<uint4*>(p)[k / 4] = make_uint4(word[k], word[k + 1], word[k + 2], word[k + 3]);
  }
}

}  // namespace opgen

#endif
