// The values that a kernel computes with: Real, Bool and Int, of LANES lanes each.
#ifndef OPGEN_SIMD_H
#define OPGEN_SIMD_H

#include "vector.h"

namespace opgen {

constexpr double INF = __builtin_inf();
constexpr double NOT_A_NUMBER = __builtin_nan("");

// ---- Bool

struct Bool {
  detail::Mask v;  // All ones or all zeros in each lane.
  Bool() = default;
  OPGEN_INLINE explicit Bool(bool value) : v(detail::Mask{} - detail::SignedWord(value)) {}
  OPGEN_INLINE explicit Bool(detail::Mask mask) : v(mask) {}
};

OPGEN_INLINE Bool operator&(Bool a, Bool b) { return Bool(a.v & b.v); }
OPGEN_INLINE Bool operator|(Bool a, Bool b) { return Bool(a.v | b.v); }
OPGEN_INLINE Bool operator!(Bool a) { return Bool(~a.v); }
OPGEN_INLINE Bool operator!=(Bool a, Bool b) { return Bool(a.v ^ b.v); }
OPGEN_INLINE Bool operator==(Bool a, Bool b) { return !(a != b); }
OPGEN_INLINE Bool where(Bool c, Bool a, Bool b) { return Bool(detail::select(c.v, a.v, b.v)); }
OPGEN_INLINE bool any(Bool a) { return detail::any_lane(a.v); }

OPGEN_INLINE Bool first_lanes(int count) {
  return Bool(detail::Mask(detail::lane_numbers() < detail::SignedWord(count)));
}

// ---- Real

struct Real {
  detail::Floats v;
  Real() = default;
  // Subtracting zero broadcasts, and keeps the sign of -0.
  OPGEN_INLINE explicit Real(double value) : v(Scalar(value) - detail::Floats{}) {}
  OPGEN_INLINE explicit Real(detail::Floats lanes) : v(lanes) {}
};

OPGEN_INLINE Real operator+(Real a, Real b) { return Real(a.v + b.v); }
OPGEN_INLINE Real operator-(Real a, Real b) { return Real(a.v - b.v); }
OPGEN_INLINE Real operator*(Real a, Real b) { return Real(a.v * b.v); }
OPGEN_INLINE Real operator/(Real a, Real b) { return Real(a.v / b.v); }
OPGEN_INLINE Real operator-(Real a) { return Real(-a.v); }
OPGEN_INLINE Bool operator==(Real a, Real b) { return Bool(detail::Mask(a.v == b.v)); }
OPGEN_INLINE Bool operator!=(Real a, Real b) { return Bool(detail::Mask(a.v != b.v)); }
OPGEN_INLINE Bool operator<(Real a, Real b) { return Bool(detail::Mask(a.v < b.v)); }
OPGEN_INLINE Bool operator<=(Real a, Real b) { return Bool(detail::Mask(a.v <= b.v)); }
OPGEN_INLINE Bool operator>(Real a, Real b) { return b < a; }
OPGEN_INLINE Bool operator>=(Real a, Real b) { return b <= a; }
OPGEN_INLINE Real where(Bool c, Real a, Real b) { return Real(detail::select(c.v, a.v, b.v)); }

// a * b + c: rounded once where the hardware can, else twice.
OPGEN_INLINE Real fma(Real a, Real b, Real c) { return Real(detail::multiply_add(a.v, b.v, c.v)); }

namespace detail {

OPGEN_INLINE Words bits(Real x) { return Words(x.v); }
OPGEN_INLINE Real from_bits(Words bits) { return Real(Floats(bits)); }
OPGEN_INLINE Real nan_where(Bool c, Real x) { return from_bits(bits(x) | Words(c.v)); }

// y, or a NaN where x is one. AVX-512 makes that choice within the instruction that gives y.
OPGEN_INLINE Real unless_nan(Real x, Floats y) {
#ifdef OPGEN_AVX512
  return where(x == x, Real(y), x);
#else
  return nan_where(x != x, Real(y));
#endif
}

}  // namespace detail

OPGEN_INLINE Real abs(Real x) { return detail::from_bits(detail::bits(x) & ~detail::SIGN_BIT); }

OPGEN_INLINE Real copysign(Real x, Real sign) {
  return detail::from_bits(detail::bits(abs(x)) | (detail::bits(sign) & detail::SIGN_BIT));
}

OPGEN_INLINE Real sign(Real x) {
  return where(x > Real(0), Real(1), where(x < Real(0), Real(-1), abs(x)));
}

// The test for NaN is on b, which is most often a constant, so that it folds away.
OPGEN_INLINE Real maximum(Real a, Real b) { return detail::unless_nan(b, detail::larger(b.v, a.v)); }
OPGEN_INLINE Real minimum(Real a, Real b) { return detail::unless_nan(b, detail::smaller(b.v, a.v)); }

OPGEN_INLINE Real clip(Real x, Real low, Real high) { return minimum(maximum(x, low), high); }

OPGEN_INLINE Real floor(Real x) { return Real(detail::round_to_integer<detail::DOWN>(x.v)); }
OPGEN_INLINE Real ceil(Real x) { return Real(detail::round_to_integer<detail::UP>(x.v)); }
OPGEN_INLINE Real rint(Real x) { return Real(detail::round_to_integer<detail::NEAREST>(x.v)); }
OPGEN_INLINE Real trunc(Real x) { return Real(detail::round_to_integer<detail::TOWARD_ZERO>(x.v)); }

// ---- Int

#if OPGEN_REAL_BITS == 32

// Two planes of 32 bits, so that lanes line up with those of Real and Bool.
struct Int {
  mutable detail::Words low, high;  // Otherwise GCC leaves each `const Int` on the stack.
  Int() = default;
  OPGEN_INLINE explicit Int(i64 value)
      : low(detail::Words{} + u32(value)), high(detail::Words{} + u32(value >> 32)) {}
  OPGEN_INLINE Int(detail::Words low_bits, detail::Words high_bits)
      : low(low_bits), high(high_bits) {}
};

OPGEN_INLINE Int operator+(Int a, Int b) {
  detail::Words low = a.low + b.low;
  return Int(low, a.high + b.high - detail::Words(low < b.low));
}

OPGEN_INLINE Int operator-(Int a, Int b) {
  return Int(a.low - b.low, a.high - b.high + detail::Words(a.low < b.low));
}

OPGEN_INLINE Int operator&(Int a, Int b) { return Int(a.low & b.low, a.high & b.high); }
OPGEN_INLINE Int operator|(Int a, Int b) { return Int(a.low | b.low, a.high | b.high); }
OPGEN_INLINE Int bitwise_xor(Int a, Int b) { return Int(a.low ^ b.low, a.high ^ b.high); }
OPGEN_INLINE Int operator~(Int a) { return Int(~a.low, ~a.high); }
OPGEN_INLINE Bool operator==(Int a, Int b) { return Bool((a.low == b.low) & (a.high == b.high)); }

OPGEN_INLINE Bool operator<(Int a, Int b) {
  return Bool((detail::Mask(a.high) < detail::Mask(b.high)) |
              ((a.high == b.high) & (a.low < b.low)));
}

OPGEN_INLINE Int where(Bool c, Int a, Int b) {
  return Int(detail::select(c.v, a.low, b.low), detail::select(c.v, a.high, b.high));
}

// A count outside [0, 64) shifts every bit out. With a constant count, the choices fold away.
OPGEN_INLINE Int left_shift(Int a, Int count) {
  using namespace detail;
  const Words n = count.low & 31, low = a.low << n, high = a.high << n | a.low >> 1 >> (31 - n);
  const Words inside = Words(((count.low >> 6) | count.high) == 0), far = -(count.low >> 5 & 1);
  return Int(low & (~far & inside), (low & (far & inside)) | (high & (~far & inside)));
}

OPGEN_INLINE Int right_shift(Int a, Int count) {
  using namespace detail;
  const Words capped = (count.low | Words(((count.low >> 6) | count.high) != 0)) & 63;
  const Words n = capped & 31, far = -(capped >> 5), sign = Words(Mask(a.high) >> 31);
  const Words low = a.low >> n | a.high << 1 << (31 - n), high = Words(Mask(a.high) >> Mask(n));
  return Int((high & far) | (low & ~far), (sign & far) | (high & ~far));
}

namespace detail {

OPGEN_INLINE Words low_words(Int a) { return a.low; }
OPGEN_INLINE Words high_words(Int a) { return a.high; }

struct WordPairs { Words first, second; };

template <typename T> OPGEN_INLINE Int to_int(const Vector<T>& v) {
  if constexpr (sizeof(T) == 8) {
    auto [first, second] = bit_cast<WordPairs>(v);
    return Int(shuffle<even_lanes>(first, second), shuffle<odd_lanes>(first, second));
  } else {
    Mask low = resize<i32, T>(v);
    return Int(Words(low), T(-1) < T(0) ? Words(low >> 31) : Words{});
  }
}

template <typename T> OPGEN_INLINE Vector<T> from_int(Int a) {
  if constexpr (sizeof(T) == 8) {
    return bit_cast<Vector<T>>(WordPairs{shuffle<zipped_lanes<0>>(a.low, a.high),
                                         shuffle<zipped_lanes<LANES / 2>>(a.low, a.high)});
  } else {
    return resize<T, u32>(a.low);
  }
}

template <int (*SOURCE)(int)> OPGEN_INLINE Int permute(Int a) {
  return Int(shuffle<SOURCE>(a.low, a.low), shuffle<SOURCE>(a.high, a.high));
}

OPGEN_OUTLINE Floats long_to_float(Words low, Words high) {
  return from_longs<i64>(from_int<i64>(Int(low, high)));
}

}  // namespace detail

OPGEN_INLINE Real to_real(Int a) {
  detail::Mask low = detail::Mask(a.low);
  if (__builtin_expect(detail::any_lane(detail::Mask(a.high) != low >> 31), 0))
    return Real(detail::long_to_float(a.low, a.high));
  return Real(__builtin_convertvector(low, detail::Floats));
}

#else

struct Int {
  detail::Words v;  // Unsigned, so that overflow wraps.
  Int() = default;
  OPGEN_INLINE explicit Int(i64 value) : v(detail::Words{} + u64(value)) {}
  OPGEN_INLINE explicit Int(detail::Words lanes) : v(lanes) {}
};

OPGEN_INLINE Int operator+(Int a, Int b) { return Int(a.v + b.v); }
OPGEN_INLINE Int operator-(Int a, Int b) { return Int(a.v - b.v); }
OPGEN_INLINE Int operator&(Int a, Int b) { return Int(a.v & b.v); }
OPGEN_INLINE Int operator|(Int a, Int b) { return Int(a.v | b.v); }
OPGEN_INLINE Int bitwise_xor(Int a, Int b) { return Int(a.v ^ b.v); }
OPGEN_INLINE Int operator~(Int a) { return Int(~a.v); }
OPGEN_INLINE Bool operator==(Int a, Int b) { return Bool(detail::Mask(a.v == b.v)); }

OPGEN_INLINE Bool operator<(Int a, Int b) {
  return Bool(detail::Mask(detail::Mask(a.v) < detail::Mask(b.v)));
}

OPGEN_INLINE Int where(Bool c, Int a, Int b) { return Int(detail::select(c.v, a.v, b.v)); }

// A count outside [0, 64) shifts every bit out.
OPGEN_INLINE Int left_shift(Int a, Int count) {
  return Int(a.v << (count.v & 63) & detail::Words(count.v >> 6 == 0));
}

OPGEN_INLINE Int right_shift(Int a, Int count) {
  using namespace detail;
  return Int(Words(Mask(a.v) >> Mask((count.v | Words(count.v >> 6 != 0)) & 63)));
}

namespace detail {

OPGEN_INLINE Words low_words(Int a) { return a.v; }
OPGEN_INLINE Words high_words(Int) { return Words{}; }

template <typename T> OPGEN_INLINE Int to_int(Vector<T> v) { return Int(resize<u64, T>(v)); }
template <typename T> OPGEN_INLINE Vector<T> from_int(Int a) { return resize<T, u64>(a.v); }
template <int (*SOURCE)(int)> OPGEN_INLINE Int permute(Int a) {
  return Int(shuffle<SOURCE>(a.v, a.v));
}

}  // namespace detail

OPGEN_INLINE Real to_real(Int a) {
#if defined(OPGEN_AVX2) || defined(OPGEN_SSE2)
  // These have no such instruction. Each half goes exactly into a mantissa; only the sum rounds.
  Real low = detail::from_bits((a.v & 0xffffffff) | 0x4330000000000000);
  Real high = detail::from_bits((a.v >> 32) ^ 0x4530000080000000);
  return (high - Real(0x1p84 + 0x1p63 + 0x1p52)) + low;
#else
  return Real(__builtin_convertvector(detail::Mask(a.v), detail::Floats));
#endif
}

#endif

OPGEN_INLINE Int operator*(Int a, Int b) {
  return detail::to_int<u64>(detail::from_int<u64>(a) * detail::from_int<u64>(b));
}

OPGEN_INLINE Int operator-(Int a) { return Int(0) - a; }
OPGEN_INLINE Bool operator!=(Int a, Int b) { return !(a == b); }
OPGEN_INLINE Bool operator>(Int a, Int b) { return b < a; }
OPGEN_INLINE Bool operator<=(Int a, Int b) { return !(b < a); }
OPGEN_INLINE Bool operator>=(Int a, Int b) { return !(a < b); }
OPGEN_INLINE Int maximum(Int a, Int b) { return where(a < b, b, a); }
OPGEN_INLINE Int minimum(Int a, Int b) { return where(b < a, b, a); }
OPGEN_INLINE Int clip(Int x, Int low, Int high) { return minimum(maximum(x, low), high); }
OPGEN_INLINE Int abs(Int a) { return where(a < Int(0), -a, a); }
OPGEN_INLINE Int sign(Int a) { return clip(a, Int(-1), Int(1)); }

namespace detail {

template <int... I> OPGEN_INLINE Int multiples(u64 step, Indices<I...>) {
#if OPGEN_REAL_BITS == 32
  return Int(Words{u32(I * step)...}, Words{u32(I * step >> 32)...});
#else
  return Int(Words{I * step...});
#endif
}

}  // namespace detail

// Lane i holds first + i * step.
OPGEN_INLINE Int iota(i64 first, i64 step) {
  return Int(first) + detail::multiples(u64(step), detail::Count<LANES>());
}

// ---- Conversions

OPGEN_INLINE Real to_real(Bool a) {
  return detail::from_bits(detail::Words(a.v) & detail::bits(Real(1)));
}

OPGEN_INLINE Int to_int(Bool a) { return detail::to_int<detail::Word>(-detail::Words(a.v)); }
OPGEN_INLINE Bool to_bool(Real a) { return a != Real(0); }
OPGEN_INLINE Bool to_bool(Int a) { return a != Int(0); }

// ---- Across lanes: a fixed tree, with the result in every lane

namespace detail {

template <int DISTANCE> constexpr int partner_lanes(int i) { return i ^ DISTANCE; }
constexpr int lane_zero(int) { return 0; }

template <int (*SOURCE)(int)> OPGEN_INLINE Real permute(Real a) {
  return Real(shuffle<SOURCE>(a.v, a.v));
}

template <int DISTANCE = LANES / 2, typename T, typename Combine>
OPGEN_INLINE T fold_lanes(T a, Combine combine) {
  if constexpr (DISTANCE == 0) return a;
  else return fold_lanes<DISTANCE / 2>(combine(a, permute<partner_lanes<DISTANCE>>(a)), combine);
}

// A row waits for this, so one test for NaN runs beside the steps, in place of one before each.
// Lanes may disagree on the sign of a zero that ties for the extreme.
template <Floats (*CHOOSE)(Floats, Floats)> OPGEN_INLINE Real extreme_lane(Real a) {
  if (__builtin_expect(any(a != a), 0)) return Real(NOT_A_NUMBER);
  return permute<lane_zero>(fold_lanes(a, [](Real x, Real y) OPGEN_INLINED { return Real(CHOOSE(y.v, x.v)); }));
}

}  // namespace detail

template <typename T> OPGEN_INLINE T lane_sum(T a) {
  return detail::fold_lanes(a, [](T x, T y) OPGEN_INLINED { return x + y; });
}

OPGEN_INLINE Real lane_max(Real a) { return detail::extreme_lane<detail::larger>(a); }
OPGEN_INLINE Real lane_min(Real a) { return detail::extreme_lane<detail::smaller>(a); }

OPGEN_INLINE Int lane_max(Int a) {
  return detail::fold_lanes(a, [](Int x, Int y) OPGEN_INLINED { return maximum(x, y); });
}

OPGEN_INLINE Int lane_min(Int a) {
  return detail::fold_lanes(a, [](Int x, Int y) OPGEN_INLINED { return minimum(x, y); });
}

}  // namespace opgen

#endif
