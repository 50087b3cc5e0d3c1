// Moving a pack of N neighbouring elements between memory and registers.
#ifndef OPGEN_PACK_CUH
#define OPGEN_PACK_CUH

#include "opgen.cuh"

namespace opgen {

// The same word, of which the compiler knows nothing. So it does not fill registers with what it
// has computed from the word before.
OPGEN_INLINE unsigned opaque(unsigned word) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(word));
#endif
  return word;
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

template <int E, int M, unsigned HIGHEST, unsigned NAN_CODE>
struct Storage<Minifloat<E, M, HIGHEST, NAN_CODE>> {
  using Format = Minifloat<E, M, HIGHEST, NAN_CODE>;
  template <typename V> static OPGEN_INLINE V decode(unsigned char bits) {
    return V(Format::decode(bits));
  }
  template <typename V> static OPGEN_INLINE unsigned char encode(V x) { return Format::encode(x); }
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

  template <typename V> OPGEN_INLINE void unpack(V (&x)[N]) const {
#pragma unroll
    for (int v = 0; v < N; ++v) x[v] = get<V>(v);
  }

  OPGEN_INLINE uint4 four(int k) const {
    return make_uint4(word[k], word[k + 1], word[k + 2], word[k + 3]);
  }

  OPGEN_INLINE void put_four(int k, uint4 four) {
    word[k] = four.x, word[k + 1] = four.y, word[k + 2] = four.z, word[k + 3] = four.w;
  }

  // Into a pack that starts as zeros.
  OPGEN_INLINE void put(int v, Bits<T> bits) {
    if constexpr (SIZE == 8) word[2 * v] = unsigned(bits), word[2 * v + 1] = unsigned(bits >> 32);
    else word[v * SIZE / 4] |= unsigned(bits) << v * SIZE % 4 * 8;
  }
};

template <typename T, typename V, int N> OPGEN_INLINE void encode(Pack<T, N>& pack, const V (&x)[N]) {
#pragma unroll
  for (int v = 0; v < N; ++v) pack.put(v, Storage<T>::encode(x[v]));
}

// A mask's bytes are set one by one, which takes one predicated instruction for each.
template <typename T, int N> OPGEN_INLINE void encode(Pack<T, N>& pack, const bool (&x)[N]) {
#pragma unroll
  for (int v = 0; v < N; ++v) {
    if (x[v]) pack.put(v, Storage<T>::encode(true));
    pack.word[v * sizeof(T) / 4] = opaque(pack.word[v * sizeof(T) / 4]);
  }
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

#if __CUDA_ARCH__ >= 890
#define OPGEN_ENCODE_PAIRS(Type, name)                                                          \
  template <int N> OPGEN_INLINE void encode(Pack<Type, N>& pack, const float (&x)[N]) {         \
    _Pragma("unroll") for (int v = 0; v < N; v += 2) {                                          \
      unsigned short pair;                                                                      \
      asm("cvt.rn.satfinite." name "x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(x[v]), "f"(x[v + 1])); \
      pack.word[v / 4] |= unsigned(pair) << v % 4 * 8;                                          \
    }                                                                                           \
  }
OPGEN_ENCODE_PAIRS(Float8E4M3, "e4m3")
OPGEN_ENCODE_PAIRS(Float8E5M2, "e5m2")
#undef OPGEN_ENCODE_PAIRS
#endif

template <typename T, typename V, int N> OPGEN_INLINE Pack<T, N> pack_of(const V (&x)[N]) {
  Pack<T, N> pack = {};
  encode(pack, x);
  return pack;
}

// In what follows, a `Spot` of tile.cuh says which elements of the pack exist. The rest read as 0.
template <typename T, typename Spot> OPGEN_INLINE bool moves_whole(const T* p, const Spot& spot) {
  constexpr int BYTES = Pack<T, Spot::PACK>::BYTES;
  return spot.is_full() &&
         (Spot::WHOLE || reinterpret_cast<size_t>(p) % (BYTES < 16 ? BYTES : 16) == 0);
}

template <typename T, typename Spot>
OPGEN_INLINE Pack<T, Spot::PACK> gather(const T* p, typename Spot::Index stride, const Spot& spot) {
  Pack<T, Spot::PACK> pack = {};
  const unsigned present = spot.present();
#pragma unroll
  for (int v = 0; v < Spot::PACK; ++v)
    if (present >> v & 1) pack.put(v, reinterpret_cast<const Bits<T>*>(p)[v * stride]);
  return pack;
}

template <int N, typename T> OPGEN_INLINE Pack<T, N> load_aligned(const T* p) {
  using P = Pack<T, N>;
  P pack;
  if constexpr (P::WORDS == 1) {
    pack.word[0] = *reinterpret_cast<const unsigned*>(p);
  } else if constexpr (P::WORDS == 2) {
    const uint2 both = *reinterpret_cast<const uint2*>(p);
    pack.word[0] = both.x, pack.word[1] = both.y;
  } else {
#pragma unroll
    for (int k = 0; k < P::WORDS; k += 4) pack.put_four(k, reinterpret_cast<const uint4*>(p)[k / 4]);
  }
  return pack;
}

// 16 bytes at a time, where the pack is whole and aligned.
template <typename T, typename Spot> OPGEN_INLINE Pack<T, Spot::PACK> load(const T* p, const Spot& spot) {
  using P = Pack<T, Spot::PACK>;
  if (!moves_whole(p, spot)) return Spot::WHOLE ? P{} : gather(p, 1, spot);
  return load_aligned<Spot::PACK>(p);
}

template <typename V, typename T, typename Spot> OPGEN_INLINE V load_one(const T* p, const Spot& spot) {
  return spot.exists() ? Storage<T>::template decode<V>(*reinterpret_cast<const Bits<T>*>(p)) : V(0);
}

// Asks for the pack's cache line, so that a later load waits only for the L2 cache.
template <typename T, typename Spot> OPGEN_INLINE void prefetch(const T* p, const Spot& spot) {
#ifdef __CUDA_ARCH__
  if (spot.is_full()) asm volatile("prefetch.global.L2 [%0];" ::"l"(p));
#endif
}

template <typename T, typename V> OPGEN_INLINE void store_one(T* p, V x) {
  *reinterpret_cast<Bits<T>*>(p) = Storage<T>::encode(x);
}

template <typename T, typename V, int N, typename Spot>
OPGEN_INLINE void scatter(T* p, typename Spot::Index stride, const V (&x)[N], const Spot& spot) {
  const unsigned present = spot.present();
#pragma unroll
  for (int v = 0; v < N; ++v)
    if (present >> v & 1) store_one(p + v * stride, x[v]);
}

// Beside a branch that stores single elements, the compiler would cut a vector into its words.
template <bool BRANCHES> OPGEN_INLINE void store_four(uint4* p, uint4 four) {
#ifdef __CUDA_ARCH__
  if constexpr (BRANCHES) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(four.x), "r"(four.y), "r"(four.z), "r"(four.w) : "memory");
    return;
  }
#endif
  *p = four;
}

template <bool BRANCHES, typename T, int N> OPGEN_INLINE void store_aligned(T* p, const Pack<T, N>& pack) {
  using P = Pack<T, N>;
  if constexpr (P::WORDS == 1) {
    *reinterpret_cast<unsigned*>(p) = pack.word[0];
  } else if constexpr (P::WORDS == 2) {
    *reinterpret_cast<uint2*>(p) = make_uint2(pack.word[0], pack.word[1]);
  } else {
#pragma unroll
    for (int k = 0; k < P::WORDS; k += 4) store_four<BRANCHES>(reinterpret_cast<uint4*>(p) + k / 4, pack.four(k));
  }
}

template <typename T, typename V, int N, typename Spot>
OPGEN_INLINE void store(T* p, const V (&x)[N], const Spot& spot) {
  if (moves_whole(p, spot)) store_aligned<!Spot::WHOLE>(p, pack_of<T>(x));
  else if (!Spot::WHOLE) scatter(p, 1, x, spot);
}

// The even and the odd elements of a run of twice the length.
template <typename T, typename V, typename W, int N, typename Spot>
OPGEN_INLINE void store_pairs(T* p, const V (&even)[N], const W (&odd)[N], const Spot& spot) {
  constexpr int BYTES = Pack<T, 2 * N>::BYTES;
  if (spot.is_full() && reinterpret_cast<size_t>(p) % (BYTES < 16 ? BYTES : 16) == 0) {
    Pack<T, 2 * N> pack = {};
#pragma unroll
    for (int v = 0; v < N; ++v) pack.put(2 * v, Storage<T>::encode(even[v])), pack.put(2 * v + 1, Storage<T>::encode(odd[v]));
    store_aligned<true>(p, pack);
  } else {
    scatter(p, 2, even, spot);
    scatter(p + 1, 2, odd, spot);
  }
}

}  // namespace opgen

#endif
