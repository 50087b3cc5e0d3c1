// The compiler's raw vectors, and the operations on them that need a target's builtins.
// Each builtin has a portable fallback. The includer defines OPGEN_REAL_BITS as 32 or 64.
#ifndef OPGEN_VECTOR_H
#define OPGEN_VECTOR_H

// Vectors wider than a register only pass between inlined functions, so no ABI is at stake.
// They go by reference, because this does not silence GCC's note about such parameters.
#pragma GCC diagnostic ignored "-Wpsabi"

#define OPGEN_INLINE inline __attribute__((always_inline))
#define OPGEN_INLINED __attribute__((always_inline))  // For a lambda.
// For rare work that would bloat a kernel. Being const, such calls still merge and vanish.
#define OPGEN_OUTLINE inline __attribute__((noinline, const, visibility("hidden")))

#if defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define OPGEN_AVX512
#define OPGEN_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define OPGEN_AVX2
#define OPGEN_VECTOR_BYTES 32
#elif defined(__SSE2__)
#define OPGEN_SSE2
#define OPGEN_VECTOR_BYTES 16
#elif defined(__aarch64__)
#define OPGEN_NEON
#define OPGEN_VECTOR_BYTES 16
#elif !defined(OPGEN_VECTOR_BYTES)
#define OPGEN_VECTOR_BYTES 16
#endif
#define OPGEN_LANES (OPGEN_VECTOR_BYTES * 8 / OPGEN_REAL_BITS)

// OPGEN_X86(max) is the builtin for the vector of Scalar, OPGEN_LIBM(tan) the one for a Scalar.
#if OPGEN_REAL_BITS == 32
#define OPGEN_PACKED(name, suffix) __builtin_ia32_##name##ps##suffix
#define OPGEN_LIBM(name) __builtin_##name##f
#define OPGEN_ARRANGEMENT ".4s"
#elif OPGEN_REAL_BITS == 64
#define OPGEN_PACKED(name, suffix) __builtin_ia32_##name##pd##suffix
#define OPGEN_LIBM(name) __builtin_##name
#define OPGEN_ARRANGEMENT ".2d"
#else
#error "Define OPGEN_REAL_BITS as 32 or 64 first."
#endif
#if defined(OPGEN_AVX2)
#define OPGEN_X86(name) OPGEN_PACKED(name, 256)
#elif defined(OPGEN_SSE2)
#define OPGEN_X86(name) OPGEN_PACKED(name, )
#endif
// Calls a builtin of AVX-512 on all lanes, with the current rounding.
#define OPGEN_WIDE(name, ...) OPGEN_PACKED(name, 512_mask)(__VA_ARGS__, ALL_LANES, 4)

// Applies a NEON instruction to the lanes of x. The builtins for these differ with each compiler and
// release, and <arm_neon.h> takes as long to compile as a kernel.
#define OPGEN_ARM(name, x) \
  __asm__(#name " %0" OPGEN_ARRANGEMENT ", %1" OPGEN_ARRANGEMENT : "=w"(x) : "w"(x))

// Clang drops a processor's builtin some releases after it gains a generic one, so that comes first.
#ifdef __clang__
#define OPGEN_HAS_GENERIC(name) __has_builtin(__builtin_elementwise_##name)
#else
#define OPGEN_HAS_GENERIC(name) 0
#endif

namespace opgen {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#if OPGEN_REAL_BITS == 32
using Scalar = float;
#else
using Scalar = double;
#endif

constexpr int LANES = OPGEN_LANES;

namespace detail {

template <typename A, typename B> constexpr bool SAME = false;
template <typename A> constexpr bool SAME<A, A> = true;

template <int BYTES> struct Integers;
template <> struct Integers<1> { using Signed = i8; using Unsigned = u8; };
template <> struct Integers<2> { using Signed = i16; using Unsigned = u16; };
template <> struct Integers<4> { using Signed = i32; using Unsigned = u32; };
template <> struct Integers<8> { using Signed = i64; using Unsigned = u64; };
template <int BYTES> using Signed = typename Integers<BYTES>::Signed;
template <int BYTES> using Unsigned = typename Integers<BYTES>::Unsigned;

template <typename T, int N> struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <typename T, int N = LANES> using Vector = typename VectorOf<T, N>::Type;

// Integers as wide as a Scalar.
using Word = Unsigned<sizeof(Scalar)>;
using SignedWord = Signed<sizeof(Scalar)>;
using Floats = Vector<Scalar>;
using Words = Vector<Word>;
using Mask = Vector<SignedWord>;

constexpr bool SINGLE = OPGEN_REAL_BITS == 32;
constexpr int MANTISSA_BITS = SINGLE ? 23 : 52;
constexpr int EXPONENT_BIAS = SINGLE ? 127 : 1023;
constexpr int ALL_LANES = (1 << LANES) - 1;  // As a mask of AVX-512.
constexpr Word SIGN_BIT = Word(1) << (OPGEN_REAL_BITS - 1);

template <int... I> struct Indices {};
template <int N, int... I> struct Count : Count<N - 1, N - 1, I...> {};
template <int... I> struct Count<0, I...> : Indices<I...> {};

template <typename To, typename From> OPGEN_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <int... I> OPGEN_INLINE Mask lane_numbers(Indices<I...>) { return Mask{I...}; }
OPGEN_INLINE Mask lane_numbers() { return lane_numbers(Count<LANES>()); }

template <int (*SOURCE)(int), typename V, int... I>
OPGEN_INLINE V shuffle(V a, V b, Indices<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, SOURCE(I)...);
#else
  return __builtin_shuffle(a, b, Vector<Signed<sizeof(a[0])>, sizeof...(I)>{SOURCE(I)...});
#endif
}

// Lane i of the result is lane SOURCE(i) of a followed by b.
template <int (*SOURCE)(int), typename V> OPGEN_INLINE V shuffle(V a, V b) {
  return shuffle<SOURCE>(a, b, Count<sizeof(a) / sizeof(a[0])>());
}

constexpr int even_lanes(int i) { return 2 * i; }
constexpr int odd_lanes(int i) { return 2 * i + 1; }
template <int FROM> constexpr int zipped_lanes(int i) { return FROM + i / 2 + i % 2 * LANES; }

// Testing the sign lets x86 blend on the mask as it is, wherever it came from.
template <typename V> OPGEN_INLINE V select(Mask mask, V a, V b) { return mask < 0 ? a : b; }

OPGEN_INLINE bool any_lane(Mask mask) {
#ifdef OPGEN_X86
  return OPGEN_X86(movmsk)(Floats(mask)) != 0;
#elif defined(OPGEN_AVX512) && OPGEN_REAL_BITS == 32
  return __builtin_ia32_cvtd2mask512(mask) != 0;
#elif defined(OPGEN_AVX512)
  return __builtin_ia32_cvtq2mask512(mask) != 0;
#else
  using Chunks = Vector<u64, OPGEN_VECTOR_BYTES / 8>;
  u64 found = 0;
#pragma GCC unroll 8
  for (int i = 0; i < OPGEN_VECTOR_BYTES / 8; ++i) found |= Chunks(mask)[i];
  return found != 0;
#endif
}

// Both return b when the two are equal or either is NaN.
#ifdef OPGEN_X86
OPGEN_INLINE Floats larger(Floats a, Floats b) { return OPGEN_X86(max)(a, b); }
OPGEN_INLINE Floats smaller(Floats a, Floats b) { return OPGEN_X86(min)(a, b); }
#elif defined(OPGEN_AVX512) && !defined(__clang__)
OPGEN_INLINE Floats larger(Floats a, Floats b) { return OPGEN_WIDE(max, a, b, a); }
OPGEN_INLINE Floats smaller(Floats a, Floats b) { return OPGEN_WIDE(min, a, b, a); }
#else
OPGEN_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
OPGEN_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
#endif

#if defined(OPGEN_AVX512) || (defined(OPGEN_X86) && defined(__FMA__)) || defined(OPGEN_NEON)
constexpr bool HAS_FMA = true;
#else
constexpr bool HAS_FMA = false;
#endif

OPGEN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if OPGEN_HAS_GENERIC(fma)
  return HAS_FMA ? __builtin_elementwise_fma(a, b, c) : a * b + c;
#elif defined(OPGEN_AVX512)
  return OPGEN_WIDE(vfmadd, a, b, c);
#elif defined(OPGEN_X86) && defined(__FMA__)
  return OPGEN_X86(vfmadd)(a, b, c);
#elif defined(OPGEN_NEON) && defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif defined(OPGEN_NEON) && OPGEN_REAL_BITS == 32
  return __builtin_aarch64_fmav4sf(a, b, c);
#elif defined(OPGEN_NEON)
  return __builtin_aarch64_fmav2df(a, b, c);
#else
  return a * b + c;
#endif
}

OPGEN_INLINE Floats square_root(Floats x) {
#if OPGEN_HAS_GENERIC(sqrt)
  return __builtin_elementwise_sqrt(x);
#elif defined(OPGEN_X86)
  return OPGEN_X86(sqrt)(x);
#elif defined(OPGEN_NEON)
  OPGEN_ARM(fsqrt, x);
  return x;
#elif defined(OPGEN_AVX512) && !defined(__clang__)
  return OPGEN_WIDE(sqrt, x, x);
#else
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) x[i] = OPGEN_LIBM(sqrt)(x[i]);
  return x;
#endif
}

#ifdef OPGEN_AVX512
constexpr bool HAS_SCALING = true;
// y * 2^n, rounded once.
OPGEN_INLINE Floats times_power_of_two(Floats y, Floats n) { return OPGEN_WIDE(scalef, y, n, y); }

#if OPGEN_REAL_BITS == 32
// Lane i of the result is lane at[i] % 32 of a followed by b.
OPGEN_INLINE Floats pick_from_pair(Floats a, Floats b, Mask at) {
#ifdef __clang__
  return __builtin_ia32_vpermi2varps512(a, at, b);
#else
  return __builtin_shuffle(a, b, at);
#endif
}
#endif
#else
constexpr bool HAS_SCALING = false;
Floats times_power_of_two(Floats y, Floats n);
#endif

// In the order of x86's immediates.
enum Rounding { NEAREST, DOWN, UP, TOWARD_ZERO };

template <Rounding MODE> OPGEN_INLINE Floats round_to_integer(Floats x) {
#if defined(OPGEN_AVX512)
  return OPGEN_PACKED(rndscale, _mask)(x, MODE | 8, x, ALL_LANES, 4);
#elif defined(OPGEN_X86) && defined(__SSE4_1__)
  return OPGEN_X86(round)(x, MODE | 8);
#elif defined(OPGEN_NEON)
  if (MODE == NEAREST) OPGEN_ARM(frintn, x);
  if (MODE == DOWN) OPGEN_ARM(frintm, x);
  if (MODE == UP) OPGEN_ARM(frintp, x);
  if (MODE == TOWARD_ZERO) OPGEN_ARM(frintz, x);
  return x;
#else
  constexpr Scalar INTEGRAL = Word(1) << MANTISSA_BITS;  // No fraction fits from here on.
  Words sign = Words(x) & SIGN_BIT;
  Floats size = Floats(Words(x) ^ sign);
  Floats y = size < INTEGRAL ? (size + INTEGRAL) - INTEGRAL : size;
  if (MODE == TOWARD_ZERO) y = y > size ? y - 1 : y;
  y = Floats(Words(y) | sign);
  if (MODE == DOWN) y = y > x ? y - 1 : y;
  if (MODE == UP) y = Floats(Words(y < x ? y + 1 : y) | sign);
  return y;
#endif
}

// A vector of at most 16 bytes, at the start of a 16-byte one.
template <typename T, typename V> OPGEN_INLINE Vector<T, 16 / sizeof(T)> pad(V v) {
  using Padded = Vector<T, 16 / sizeof(T)>;
  if constexpr (sizeof v == 16) return Padded(v);
  else return Padded(Vector<Unsigned<sizeof v>, 16 / sizeof v>{bit_cast<Unsigned<sizeof v>>(v)});
}

// The first bytes of a 16-byte vector.
template <typename V, typename Padded> OPGEN_INLINE V unpad(Padded v) {
  if constexpr (sizeof(V) == 16) return V(v);
  else return bit_cast<V>(Vector<Unsigned<sizeof(V)>, 16 / sizeof(V)>(v)[0]);
}

template <int N> constexpr int low_halves_zipped(int i) { return i / 2 + i % 2 * N; }

// The first lanes of a 16-byte vector of integers, extended to BYTES each.
template <int BYTES, typename T> OPGEN_INLINE auto widen(Vector<T, 16 / sizeof(T)> v) {
  constexpr int N = 16 / sizeof(T);
  if constexpr (sizeof(T) == BYTES) {
    return v;
  } else if constexpr (T(-1) < T(0)) {
    using Wide = Signed<2 * sizeof(T)>;
    return widen<BYTES, Wide>(Vector<Wide, N / 2>(shuffle<low_halves_zipped<N>>(v, Vector<T, N>(v < 0))));
  } else {
    using Wide = Unsigned<2 * sizeof(T)>;
    return widen<BYTES, Wide>(Vector<Wide, N / 2>(shuffle<low_halves_zipped<N>>(v, Vector<T, N>{})));
  }
}

// Converts integer lanes as a cast would. GCC only vectorises steps that double or halve.
template <typename To, typename From> OPGEN_INLINE Vector<To> resize(const Vector<From>& v) {
  constexpr int FROM = sizeof(From), TO = sizeof(To);
  [[maybe_unused]] constexpr bool SIGNED = From(-1) < From(0);
#if defined(OPGEN_AVX2) && !defined(__clang__)
#define OPGEN_EXTEND(from, to, Lane, suffix)                                \
  if constexpr (FROM == from && TO == to && TO == sizeof(Scalar))           \
    return Vector<To>(SIGNED ? __builtin_ia32_pmovsx##suffix(pad<Lane>(v))  \
                             : __builtin_ia32_pmovzx##suffix(pad<Lane>(v)));
  OPGEN_EXTEND(1, 4, char, bd256)
  OPGEN_EXTEND(2, 4, i16, wd256)
  OPGEN_EXTEND(1, 8, char, bq256)
  OPGEN_EXTEND(2, 8, i16, wq256)
  OPGEN_EXTEND(4, 8, i32, dq256)
#undef OPGEN_EXTEND
  if constexpr (SAME<From, u16> && TO == 4 && LANES == 4)
    return Vector<To>(__builtin_ia32_pmovzxwd128(pad<i16>(v)));
#elif defined(OPGEN_AVX512) && !defined(__clang__)
  // GCC would extend the halves apart, and then join them.
#define OPGEN_EXTEND(from, to, lanes, suffix)                                                       \
  if constexpr (FROM == from && TO == to && TO == sizeof(Scalar))                                   \
    return Vector<To>(SIGNED ? __builtin_ia32_pmovsx##suffix(lanes, Vector<Signed<TO>>{}, ALL_LANES) \
                             : __builtin_ia32_pmovzx##suffix(lanes, Vector<Signed<TO>>{}, ALL_LANES));
  OPGEN_EXTEND(1, 4, pad<char>(v), bd512_mask)
  OPGEN_EXTEND(2, 4, Vector<Signed<FROM>>(v), wd512_mask)
  OPGEN_EXTEND(1, 8, pad<char>(v), bq512_mask)
  OPGEN_EXTEND(2, 8, Vector<Signed<FROM>>(v), wq512_mask)
  OPGEN_EXTEND(4, 8, Vector<Signed<FROM>>(v), dq512_mask)
#undef OPGEN_EXTEND
#elif OPGEN_VECTOR_BYTES == 16 && !defined(__clang__)
  // GCC extends a vector that is shorter than a register lane by lane.
  if constexpr (FROM < TO && TO <= sizeof(Scalar)) return unpad<Vector<To>>(widen<TO, From>(pad<From>(v)));
#endif
  if constexpr (TO > 2 * FROM) {
    if constexpr (SIGNED) return resize<To, Signed<TO / 2>>(resize<Signed<TO / 2>, From>(v));
    else return resize<To, Unsigned<TO / 2>>(resize<Unsigned<TO / 2>, From>(v));
  } else if constexpr (FROM > 2 * TO) {
    return resize<To, Unsigned<FROM / 2>>(resize<Unsigned<FROM / 2>, From>(v));
  } else {
    return __builtin_convertvector(v, Vector<To>);
  }
}

// Converts 64-bit integers as a cast would.
template <typename T> OPGEN_INLINE Floats from_longs(const Vector<T>& v) {
#if defined(OPGEN_NEON) && defined(__clang__) && OPGEN_REAL_BITS == 32
  // Some releases go through double, and so round twice. Where that would drop the last 11 bits,
  // the next records whether any was set, which makes the first rounding exact.
  const Vector<T> odd = (v | ((v & 0x7ff) + 0x7ff)) & ~T(0x7ff);
  return __builtin_convertvector((v < 0 ? ~v : v) >> 53 == 0 ? v : odd, Floats);
#else
  return __builtin_convertvector(v, Floats);
#endif
}

// As resize, for lanes whose values fit the signed type of To's size.
template <typename To> OPGEN_INLINE Vector<To> pack(Vector<i32> v) {
  static_assert(sizeof(To) <= 2);
#ifdef OPGEN_X86
#if OPGEN_LANES == 8
  auto shorts = __builtin_ia32_packssdw128(__builtin_ia32_vextractf128_si256(v, 0),
                                           __builtin_ia32_vextractf128_si256(v, 1));
#else
  auto shorts = __builtin_ia32_packssdw128(pad<i32>(v), pad<i32>(v));
#endif
  if constexpr (sizeof(To) == 2) return unpad<Vector<To>>(shorts);
  else return unpad<Vector<To>>(__builtin_ia32_packsswb128(shorts, shorts));
#else
  return resize<To, i32>(v);
#endif
}

}  // namespace detail
}  // namespace opgen

#endif
