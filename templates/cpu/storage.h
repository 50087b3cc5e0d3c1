// The element types of arrays, and how Real, Int and Bool are loaded from and stored to them.
#ifndef OPGEN_STORAGE_H
#define OPGEN_STORAGE_H

#include "memory.h"
#include "minifloats.h"
#include "simd.h"

namespace opgen {

struct Half { u16 bits; };
struct BFloat16 { u16 bits; };

enum class DType {
  boolean, int8, int16, int32, int64, uint8, uint16, uint32, uint64,
  float16, bfloat16, float32, float64,
  float8_e4m3fn, float8_e5m2, float4_e2m1fn, float8_e8m0fnu
};

namespace detail {

// The type of a raw vector's lanes, for each element type.
template <typename T> struct LaneOf { using Type = T; };
template <> struct LaneOf<bool> { using Type = u8; };
template <> struct LaneOf<Half> { using Type = u16; };
template <> struct LaneOf<BFloat16> { using Type = u16; };
template <> struct LaneOf<Float8E4M3> { using Type = u8; };
template <> struct LaneOf<Float8E5M2> { using Type = u8; };
template <typename T> using Lane = typename LaneOf<T>::Type;
template <typename T> using Stored = Vector<Lane<T>>;

template <typename T> constexpr bool IS_SHORT_FLOAT = SAME<T, Half> || SAME<T, BFloat16>;
template <typename T> constexpr bool IS_FLOAT8 = SAME<T, Float8E4M3> || SAME<T, Float8E5M2>;
template <typename T>
constexpr bool IS_FLOAT = IS_SHORT_FLOAT<T> || IS_FLOAT8<T> || SAME<T, float> || SAME<T, double>;

using Singles = Vector<float>;
using SingleBits = Vector<u32>;

OPGEN_INLINE Singles from_half(Vector<u16> half) {
#if defined(__clang__) && (defined(__F16C__) || defined(OPGEN_NEON))
  return __builtin_convertvector(Vector<__fp16>(half), Singles);
#elif defined(OPGEN_AVX512) && OPGEN_LANES == 16
  return __builtin_ia32_vcvtph2ps512_mask(Vector<i16>(half), Singles{}, 0xffff, 4);
#elif defined(__F16C__) && OPGEN_LANES == 8
  return __builtin_ia32_vcvtph2ps256(Vector<i16>(half));
#elif defined(__F16C__) && OPGEN_LANES == 4
  return __builtin_ia32_vcvtph2ps(pad<i16>(half));
#elif defined(OPGEN_NEON)
  Vector<float, 4> wide;
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(pad<u16>(half)));
  return unpad<Singles>(wide);
#else
  SingleBits wide = resize<u32, u16>(half), size = wide & 0x7fff;
  SingleBits normal = (size << 13) + ((127 - 15) << 23);
  normal = size >= 0x7c00 ? normal | 0x7f800000 : normal;
  SingleBits subnormal = SingleBits(Singles(size | 0x3f000000) - 0.5f);
  return Singles((size < 0x400 ? subnormal : normal) | (wide ^ size) << 16);
#endif
}

OPGEN_INLINE Vector<u16> to_half(Singles x) {
#if defined(OPGEN_AVX512) && OPGEN_LANES == 16
  return Vector<u16>(__builtin_ia32_vcvtps2ph512_mask(x, 0, Vector<i16>{}, 0xffff));
#elif defined(__F16C__) && OPGEN_LANES == 8
  return Vector<u16>(__builtin_ia32_vcvtps2ph256(x, 0));
#elif defined(__F16C__) && OPGEN_LANES == 4
  return unpad<Vector<u16>>(__builtin_ia32_vcvtps2ph(x, 0));
#elif defined(OPGEN_NEON)
  Vector<u16, 8> narrow;
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(pad<float>(x)));
  return unpad<Vector<u16>>(narrow);
#else
  SingleBits size = SingleBits(x) & 0x7fffffff;
  SingleBits normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
  SingleBits subnormal = SingleBits(Singles(size) + 0.5f) - 0x3f000000;
  SingleBits half = Singles(size) < 0x1p-14f ? subnormal : normal;
  half = Singles(size) >= 0x1p16f ? SingleBits{} + 0x7c00 : half;
  half = x != x ? SingleBits{} + 0x7e00 : half;
  return resize<u16, u32>(half | (SingleBits(x) ^ size) >> 16);
#endif
}

// A float that rounds to either 16-bit type as x itself would. A double keeps 13 bits, which even a
// subnormal float holds exactly wherever it matters; the last records whether any were dropped.
OPGEN_INLINE Singles round_to_odd_single(Real x) {
  constexpr Word DROPPED = (Word(1) << (MANTISSA_BITS - 12)) - 1;
  if (!SINGLE) x = from_bits((bits(x) | ((bits(x) & DROPPED) + DROPPED)) & ~DROPPED);
  return __builtin_convertvector(x.v, Singles);
}

// The nearest bfloat16, in the upper 16 bits.
OPGEN_INLINE SingleBits round_to_bfloat16(Real x) {
  Singles single = round_to_odd_single(x);
  SingleBits rounded = SingleBits(single) + 0x7fff + (SingleBits(single) >> 16 & 1);
  return rounded | SingleBits(single != single);
}

#if defined(OPGEN_AVX512) && defined(__AVX512BF16__) && OPGEN_REAL_BITS == 32
#define OPGEN_HAS_BFLOAT16
// A bit for each. The processor's own conversion takes them for zeros.
OPGEN_INLINE u16 subnormal_lanes(Real x) { return __builtin_ia32_fpclassps512_mask(x.v, 0x20, 0xffff); }
#endif

OPGEN_INLINE Vector<u16> to_bfloat16(Real x) {
#ifdef OPGEN_HAS_BFLOAT16
  if (__builtin_expect(!subnormal_lanes(x), 1)) {
    Vector<u16> narrow;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(x.v));
    return narrow;
  }
#endif
  return pack<u16>(Vector<i32>(round_to_bfloat16(x)) >> 16);
}

OPGEN_INLINE Singles from_bfloat16(Vector<u16> v) {
#if defined(OPGEN_AVX512) && OPGEN_LANES == 16
  Singles wide;  // One shuffle, with the low halves masked off, in place of an extension and a shift.
  const Mask places = lane_numbers() << 16;
  __asm__("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(wide) : "v"(v), "v"(places), "Yk"(0xaaaaaaaau));
  return wide;
#else
  return Singles(resize<u32, u16>(v) << 16);
#endif
}

template <typename T> OPGEN_INLINE Real decode_real(const Stored<T>& v) {
  if constexpr (SAME<T, Half>) {
    return decode_real<float>(from_half(v));
  } else if constexpr (SAME<T, BFloat16>) {
    return decode_real<float>(from_bfloat16(v));
  } else if constexpr (IS_FLOAT8<T>) {
    return decode_minifloat<T>(resize<Word, u8>(v));
  } else if constexpr (IS_FLOAT<T>) {
    return Real(__builtin_convertvector(v, Floats));
  } else if constexpr (SAME<T, u64>) {
    return Real(from_longs<u64>(v));
  } else if constexpr (SAME<T, bool>) {
    return to_real(Bool(Mask(resize<SignedWord, u8>(v) > 0)));
  } else if constexpr (sizeof(T) < 4 || SAME<T, i32>) {
    return Real(__builtin_convertvector((resize<i32, T>(v)), Floats));
  } else {
    return to_real(to_int<T>(v));
  }
}

template <typename T> OPGEN_INLINE Bool decode_bool(const Stored<T>& v) {
  if constexpr (IS_SHORT_FLOAT<T>) {
    return decode_bool<u16>(v & 0x7fff);
  } else if constexpr (IS_FLOAT8<T>) {
    return decode_bool<u8>(v & 0x7f);
  } else if constexpr (sizeof(T) < sizeof(Scalar) && !IS_FLOAT<T>) {
    // Extended with zeros, a lane is positive or 0, and x86 compares for "greater" in one step.
    using Bits = Unsigned<sizeof(T)>;
    return Bool(Mask(resize<SignedWord, Bits>(Vector<Bits>(v)) > 0));
  } else {
    return Bool(__builtin_convertvector(v != 0, Mask));
  }
}

template <typename V, typename T> OPGEN_INLINE V decode(const Stored<T>& v) {
  if constexpr (SAME<V, Real>) {
    return decode_real<T>(v);
  } else if constexpr (SAME<V, Bool>) {
    return decode_bool<T>(v);
  } else {
    static_assert(!IS_FLOAT<T>, "Int loads from integers and bools");
    if constexpr (SAME<T, bool>) return opgen::to_int(decode_bool<T>(v));
    else return to_int<T>(v);
  }
}

template <typename T> OPGEN_INLINE Stored<T> encode(Real x) {
  static_assert(IS_FLOAT<T>, "Real stores to floats");
  if constexpr (SAME<T, Half>) {
    return to_half(round_to_odd_single(x));
  } else if constexpr (SAME<T, BFloat16>) {
    return to_bfloat16(x);
  } else if constexpr (IS_FLOAT8<T>) {
    return pack<u8>(resize<i32, SignedWord>(encode_minifloat<T>(x)));
  } else {
    return __builtin_convertvector(x.v, Vector<T>);
  }
}

template <typename T> OPGEN_INLINE Stored<T> encode(Int a) {
  static_assert(!IS_FLOAT<T> && !SAME<T, bool>, "Int stores to integers");
  return from_int<T>(a);
}

template <typename T> OPGEN_INLINE Stored<T> encode(Bool a) {
  static_assert(SAME<T, bool> || SAME<T, u8>, "Bool stores to bool and u8");
  return pack<u8>(resize<i32, SignedWord>(a.v) & 1);
}

template <typename T> OPGEN_INLINE Real round_through(Real x) {
  return decode_real<T>(encode<T>(x));
}

template <typename T> OPGEN_INLINE Int wrap_to(Int a) { return to_int<T>(from_int<T>(a)); }

// Truncates and saturates to [low, high], where high + 1 is a power of two.
OPGEN_INLINE Int saturate(Real x, i64 low, i64 high) {
  Real lowest = Real(double(low)), limit = Real(double(u64(high) + 1));
  Floats inside = where((x > lowest) & (x < limit), x, Real(0)).v;
  Int whole = high >> 31 == 0 ? to_int<i32>(__builtin_convertvector(inside, Vector<i32>))
                              : to_int<i64>(__builtin_convertvector(inside, Vector<i64>));
  return where(x >= limit, Int(high), where(x <= lowest, Int(low), whole));
}

}  // namespace detail

// ---- Casts. Each DType is a constant after inlining.

OPGEN_INLINE Real cast(Real x, DType type) {
  switch (type) {
    case DType::float16: return detail::round_through<Half>(x);
    case DType::bfloat16:
      return detail::decode_real<float>(detail::Singles(detail::round_to_bfloat16(x) & 0xffff0000));
    case DType::float32: return detail::round_through<float>(x);
    case DType::float8_e4m3fn: return detail::round_to_minifloat<Float8E4M3>(x);
    case DType::float8_e5m2: return detail::round_to_minifloat<Float8E5M2>(x);
    default: return x;
  }
}

OPGEN_INLINE Int cast(Int a, DType type) {
  switch (type) {
    case DType::boolean: return to_int(to_bool(a));
    case DType::int8: return ((a + Int(0x80)) & Int(0xff)) - Int(0x80);
    case DType::int16: return ((a + Int(0x8000)) & Int(0xffff)) - Int(0x8000);
    case DType::int32: return detail::wrap_to<i32>(a);
    case DType::uint8: return a & Int(0xff);
    case DType::uint16: return a & Int(0xffff);
    case DType::uint32: return a & Int(0xffffffff);
    default: return a;
  }
}

// Truncates and saturates; NaN becomes 0. An Int cannot hold the upper half of uint64.
OPGEN_INLINE Int to_int(Real x, DType type) {
  if (type == DType::boolean) return to_int(to_bool(x));
  bool is_signed = type <= DType::int64;
  int width = 8 << (int(type) - int(is_signed ? DType::int8 : DType::uint8));
  i64 high = i64(~u64(0) >> (64 - width + (is_signed || width == 64)));
  return detail::saturate(x, is_signed ? -high - 1 : 0, high);
}

// ---- A float's bits. A kernel that names float64 computes in it.

namespace detail {

// Every NaN has the same bits but for its sign.
template <typename T> OPGEN_INLINE Words short_float_bits(Real x, Word nan) {
  const Words sign = bits(x) >> (OPGEN_REAL_BITS - 1) << 15;
  return select((x != x).v, sign | nan, resize<Word, u16>(encode<T>(x)));
}

OPGEN_INLINE Words format_bits(Real x, DType type) {
  switch (type) {
    case DType::float16: return short_float_bits<Half>(x, 0x7e00);
    case DType::bfloat16: return short_float_bits<BFloat16>(x, 0x7fc0);
    case DType::float32: return resize<Word, u32>(SingleBits(encode<float>(x)));
    case DType::float8_e4m3fn: return Words(encode_minifloat<Float8E4M3>(x)) & 0xff;
    case DType::float8_e5m2: return Words(encode_minifloat<Float8E5M2>(x)) & 0xff;
    case DType::float4_e2m1fn: return Words(encode_minifloat<Float4E2M1>(x)) & 0xf;
    default: return encode_power_of_two(x);
  }
}

}  // namespace detail

OPGEN_INLINE Int to_bits(Real x, DType type) {
  using namespace detail;
  if (type == DType::float64) return detail::to_int<u64>(Vector<u64>(encode<double>(x)));
  return detail::to_int<Word>(format_bits(x, type));
}

OPGEN_INLINE Real from_bits(Int a, DType type) {
  using namespace detail;
  const Words low = low_words(a);
  switch (type) {
    case DType::float16: return decode_real<Half>(from_int<u16>(a));
    case DType::bfloat16: return decode_real<float>(Singles(from_int<u32>(a) << 16));
    case DType::float32: return decode_real<float>(Singles(from_int<u32>(a)));
    case DType::float8_e4m3fn: return decode_minifloat<Float8E4M3>(low);
    case DType::float8_e5m2: return decode_minifloat<Float8E5M2>(low);
    case DType::float4_e2m1fn: return decode_minifloat<Float4E2M1>(low);
    case DType::float8_e8m0fnu: return decode_power_of_two(low);
    default: return decode_real<double>(Vector<double>(from_int<u64>(a)));
  }
}

// ---- Loads, with V one of Real, Int and Bool. 1 <= count <= LANES, and later lanes are 0.

template <typename V, typename T> OPGEN_INLINE V load(const T* p) {
  return detail::decode<V, T>(detail::read<detail::Stored<T>>(p));
}

template <typename V, typename T> OPGEN_INLINE V load(const T* p, int count) {
  if (__builtin_constant_p(count) && count == LANES) return load<V>(p);
  return detail::decode<V, T>(detail::read_first<detail::Lane<T>>(p, count));
}

// The stride counts elements, and may be 0 or negative.
template <typename V, typename T> OPGEN_INLINE V gather(const T* p, i64 stride, int count) {
  using namespace detail;
  return decode<V, T>(read_strided<Lane<T>>(p, stride, count, Count<LANES>()));
}

namespace detail {

// A vector of int64s would take two registers, and go through the stack.
template <typename V, typename T> OPGEN_INLINE V decode_one(Lane<T> bits) {
  if constexpr (SAME<V, Int> && !SAME<T, bool>) return Int(i64(bits));
  else return decode<V, T>(bits - Stored<T>{});
}

}  // namespace detail

template <typename V, typename T> OPGEN_INLINE V splat(const T* p) {
  return detail::decode_one<V, T>(detail::read<detail::Lane<T>>(p));
}

// ---- Stores: Real to floats, Int to integers, Bool to bool and u8.

template <typename T, typename V> OPGEN_INLINE void store(T* p, V value) {
  detail::write(p, detail::encode<T>(value));
}

template <typename T, typename V> OPGEN_INLINE void store(T* p, V value, int count) {
  if (__builtin_constant_p(count) && count == LANES) return store(p, value);
  detail::write_first<detail::Lane<T>>(p, detail::encode<T>(value), count);
}

template <typename T, typename V> OPGEN_INLINE void scatter(T* p, i64 stride, V value, int count) {
  using namespace detail;
  write_strided<Lane<T>>(p, stride, encode<T>(value), count, Count<LANES>());
}

// A store that bypasses the cache where alignment and size allow. Follow with stream_fence.
template <typename T, typename V> OPGEN_INLINE void stream(T* p, V value) {
  detail::write_around_cache(p, detail::encode<T>(value));
}

OPGEN_INLINE void stream_fence() {
#ifdef __SSE2__
  __builtin_ia32_sfence();
#else
  __atomic_thread_fence(__ATOMIC_RELEASE);
#endif
}

}  // namespace opgen

#endif
