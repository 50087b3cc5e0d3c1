// What an op's mathematics may call, beyond CUDA's own functions. Real is float or double.
#ifndef OPGEN_CUH
#define OPGEN_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define OPGEN_INLINE __device__ __forceinline__

namespace opgen {

using Int = long long;

enum class DType {
  boolean, int8, int16, int32, int64, uint8, uint16, uint32, uint64,
  float16, bfloat16, float32, float64,
  float8_e4m3fn, float8_e5m2, float4_e2m1fn, float8_e8m0fnu
};

constexpr double INF = __builtin_huge_val();
constexpr double NOT_A_NUMBER = __builtin_nan("");
constexpr Int INT_HIGHEST = 0x7fffffffffffffff, INT_LOWEST = -INT_HIGHEST - 1;

template <typename T> OPGEN_INLINE T square(T x) { return x * x; }
template <typename T> OPGEN_INLINE T cube(T x) { return x * x * x; }

// Unlike `?:`, this computes both sides, so a kernel needs no branch for each element.
template <typename A, typename B> OPGEN_INLINE auto where(bool condition, A then, B otherwise) {
  return condition ? then : otherwise;
}

// Unlike fmax and fmin, these pass a NaN on.
template <typename T> OPGEN_INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> OPGEN_INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

#if __CUDA_ARCH__ >= 800
OPGEN_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

OPGEN_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <typename T> OPGEN_INLINE T clip(T x, T low, T high) {
  return minimum(maximum(x, low), high);
}

template <typename T> OPGEN_INLINE T sign(T x) {
  return x > T(0) ? T(1) : x < T(0) ? T(-1) : x != x ? x : T(0);
}

// Of a number of moderate size, for which one instruction is right to 1 ULP.
OPGEN_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0f / x;
#endif
}

OPGEN_INLINE double reciprocal(double x) { return 1.0 / x; }

// The two divisions below are for a divisor that many elements share. Neither has a branch, and
// what comes before the first use of x is pure, so a thread computes it once for each divisor,
// provided that the first call is unconditional: calls in the arms of separate ?: share nothing.
// Both correct a product with the reciprocal by its remainder, as Markstein does. They make the
// divisor positive and negate the remainder, so that an exact quotient gains -0 and keeps its sign.

// x / d, bit for bit, in 10 instructions for each x.
OPGEN_INLINE float divide(float x, float d) {
  // |d| = m 2^e with m in [1, 2), and scale = 2^(-22 - e) with d's sign: 0 or inf where 1 / d is.
  const float boost = fabs(d) < 1.0f ? 0x1p24f : 0x1p-24f;
  const int bits = __float_as_int(d * boost);
  const float m = __int_as_float((bits & 0x007fffff) | 0x3f800000);
  const float inverse = __int_as_float(max(0x7f000000 - (bits & 0x7f800000), 0));
  // minimum() passes a NaN on. A ?: would have the compiler repeat all this for each x.
  const float scale = copysign(inverse + minimum(fabs(d), 0.0f), d) * (boost * 0x1p-22f);
  // This divisor is a whole number, so even a subnormal quotient has an exact remainder.
  const float divisor = m * 0x1p32f, r = 1.0f / divisor;
  // 2^52 / divisor in two words. Without the second, a subnormal tie would not round to even.
  // Its own last bit counts where m is all ones.
  const float high = r * 0x1p52f, miss = fma(-r, divisor, 1.0f);
  const float low = fma(miss * high, miss, miss * high);
  const float least_large = fabs(d) * 0x1p-60f;

  // A large quotient is found 2^54 times too small, so that only the last product can overflow.
  const bool large = fabs(x) >= least_large;
  const float scaled = x * (large ? scale : scale * 0x1p54f);
  const float rough = scaled * r, excess = fma(rough, divisor, -scaled);
  // Where `rough` is infinite the error is NaN, which fmin drops.
  const float error = fmin(fma(excess, high, excess * low), 0x1p127f);
  const float quotient = fma(error, -0x1p-52f, rough);
  return large ? quotient * 0x1p54f : quotient;
}

// x / d in 5 instructions for each x, for a sum, whose last bit is not promised anyway. It is exact
// but for two cases: a quotient below 2^-100 (8e-31) may be the float next to the right one, and a
// quotient of +-FLT_MAX may be infinite. Zeros, infinities and NaN in x or d give what x / d does.
OPGEN_INLINE float divide_by_total(float x, float d) {
  // A divisor below 1 is raised towards 1, and a huge one is lowered until 1 / divisor is normal.
  const float raise = __int_as_float(0x7e800000 - (__float_as_int(d) & 0x7f800000));
  const float scale = copysign(fabs(d) < 1.0f ? raise : fabs(d) < 0x1p64f ? 1.0f : 0x1p-32f, d);
  const float divisor = d * scale, r = 1.0f / divisor;

  const float scaled = x * scale, rough = scaled * r, excess = fma(rough, divisor, -scaled);
  return fabs(excess) < float(INF) ? fma(excess, -r, rough) : rough;
}

OPGEN_INLINE double divide(double x, double d) { return x / d; }
OPGEN_INLINE double divide_by_total(double x, double d) { return x / d; }

// CUDA's own, which the float versions below would hide.
OPGEN_INLINE double cuda_erfc(double x) { return erfc(x); }
OPGEN_INLINE double cuda_expm1(double x) { return expm1(x); }

// It has the constants, and so the bits, of CUDA's expm1f. One clip replaces that one's five tests
// for large and small results. With x = n ln 2 + r, it is 2^n expm1(r) + 2^n - 1.
OPGEN_INLINE float short_expm1(float x) {
  const bool small = fabs(x) < 0.41f;
  const float bounded = clip(x, -18.0f, 89.0f);
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits.
  const float biased = (small ? 0.0f : bounded * 1.44269502f) + 0x1.8p23f, n = biased - 0x1.8p23f;
  const float r = fma(-n, 1.42860677e-6f, fma(-n, 0.693145752f, bounded));
  const float high = fma(fma(r, 1.38795073e-3f, 8.38241260e-3f), r, 4.16678302e-2f);
  const float near = fma(r, r * fma(fma(high, r, 1.66663975e-1f), r, 0.49999994f), r);
  const float half = __uint_as_float((__float_as_uint(biased) << 23) + 0x3f000000);  // of 2^n
  return copysign(small ? near : 2.0f * fma(near, half, half - 0.5f), x);
}

#ifdef __CUDA_ARCH__
OPGEN_INLINE float expm1(float x) { return short_expm1(x); }
OPGEN_INLINE double expm1(double x) { return cuda_expm1(x); }
#endif

// exp(-a^2) / erfc(a), as scripts/fit_polynomials.py fits it: 1 + a (sqrt(pi) - P(a) / Q(a)).
OPGEN_INLINE float bell_over_erfc(float a) {
  const float p = fma(fma(fma(0.999871373f, a, 5.77115345f), a, 14.5141754f), a, 16.7508049f);
  const float q = fma(fma(fma(a + 6.65323305f, a, 20.4667511f), a, 33.5675735f), a, 26.0075893f);
  return fma(a, fma(-p, reciprocal(q), 1.77245385f), 1.0f);
}

// CUDA's erfcf is long enough to keep a kernel of a half type from the memory limit.
OPGEN_INLINE float erfc(float x) {
  const float a = minimum(fabs(x), 10.25f), square = a * a, scale = reciprocal(bell_over_erfc(a));
  // exp magnifies the rounding error of the square, so that error is taken out again.
  const float tail = exp(-square) * fma(fma(-a, a, square), scale, scale);
  return x < 0.0f ? 2.0f - tail : tail;
}

OPGEN_INLINE double erfc(double x) { return cuda_erfc(x); }

// A ROUGH function may be less precise, because its result is stored in 16 bits.
enum Precision { FINE, ROUGH };

template <Precision, typename Real> OPGEN_INLINE Real twice_normal_cdf(Real x) {
  return erfc(Real(-0.7071067811865476) * x);
}

template <Precision, typename Real> OPGEN_INLINE Real gaussian(Real x) {
  return exp(Real(-0.5) * x * x);
}

template <Precision = FINE, typename Real> OPGEN_INLINE Real sigmoid(Real x) {
  const Real small = exp(-fabs(x));
  return (x > Real(0) ? Real(1) : small) * reciprocal(Real(1) + small);
}

// sigmoid(x) * sigmoid(-x)
template <Precision = FINE, typename Real> OPGEN_INLINE Real sigmoid_slope(Real x) {
  const Real small = exp(-fabs(x)), large = reciprocal(Real(1) + small);
  return small * large * large;
}

template <typename Real> OPGEN_INLINE Real logaddexp(Real a, Real b) {
  return maximum(a, b) + log1p(exp(a == b ? Real(0) : -fabs(a - b)));
}

template <typename Real> OPGEN_INLINE Real xlogy(Real x, Real y) {
  return x == Real(0) && y == y ? Real(0) : x * log(y);
}

// What twofold.cuh and tails.cuh need of a target.
namespace detail {

template <typename Real> constexpr bool IS_FLOAT32 = sizeof(Real) == 4;

template <typename Real> OPGEN_INLINE Real exact_fma(Real a, Real b, Real c) { return fma(a, b, c); }
template <typename Real> OPGEN_INLINE Real inverse(Real x) { return reciprocal(x); }
template <typename Real> OPGEN_INLINE Real negative_abs(Real x) { return -fabs(x); }
template <Precision, typename Real> OPGEN_INLINE Real exponential(Real x) { return exp(x); }

template <typename Real> OPGEN_INLINE Real by_sign(Real x, Real negative, Real positive) {
  return copysign(Real(1), x) < Real(0) ? negative : positive;
}

// For a divisor of moderate size. The remainder makes up for the reciprocal's error.
OPGEN_INLINE float quotient(float a, float b) {
  const float r = reciprocal(b), rough = a * r;
  return fma(fma(-rough, b, a), r, rough);
}

OPGEN_INLINE double quotient(double a, double b) { return a / b; }

}  // namespace detail

// As in Python, the quotient rounds down and the remainder has the sign of the divisor.
OPGEN_INLINE Int floor_divide(Int a, Int b) {
  if (b == 0 || b == -1) return b == 0 ? 0 : Int(0ull - a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

OPGEN_INLINE Int remainder(Int a, Int b) {
  const Int rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename Real> OPGEN_INLINE Real remainder(Real a, Real b) {
  const Real rest = fmod(a, b);
  if (rest == Real(0)) return copysign(Real(0), b);
  return (rest < Real(0)) != (b < Real(0)) ? rest + b : rest;
}

template <typename Real> OPGEN_INLINE Real floor_divide(Real a, Real b) {
  if (b == Real(0)) return a / b;
  const Real rest = fmod(a, b);
  const bool overshot = rest != Real(0) && (rest < Real(0)) != (b < Real(0));
  const Real quotient = (a - rest) / b - Real(overshot);
  if (quotient == Real(0)) return copysign(Real(0), a / b);
  const Real whole = floor(quotient);
  return quotient - whole > Real(0.5) ? whole + Real(1) : whole;
}

// A count outside [0, 64) shifts every bit out.
OPGEN_INLINE Int left_shift(Int a, Int count) { return count >> 6 ? 0 : Int((0ull + a) << count); }
OPGEN_INLINE Int right_shift(Int a, Int count) { return a >> (count >> 6 ? 63 : count); }
OPGEN_INLINE Int bitwise_xor(Int a, Int b) { return a ^ b; }

// A constant table, which lies in global memory and stays in the L1 cache. Constant memory would
// serve the threads of a warp one at a time. A negative position counts from the end.
template <typename T, int N> struct Table {
  static constexpr int SIZE = N;
  T entries[N];
};

// In a constant, a conversion that overflows or gives 0 would be an error.
template <typename V, typename T> __host__ __device__ constexpr V as_entry(T x) {
  if constexpr (sizeof(V) < sizeof(T)) {
    if (x != x) return V(NOT_A_NUMBER);
    if (x < 0) return -as_entry<V>(-x);
    if (x > 0x1.fffffep127) return V(x < 0x1.ffffffp127 ? 0x1.fffffep127 : INF);
    if (x > 0 && x <= 0x1p-150) return V(0);
  }
  return V(x);
}

template <typename V, typename T, int N>
__host__ __device__ constexpr Table<V, N + 1> with_fill(const Table<T, N>& given) {
  Table<V, N + 1> table = {};
  for (int i = 0; i < N; ++i) table.entries[i] = as_entry<V>(given.entries[i]);
  if constexpr (V(0.5) != V(0)) table.entries[N] = V(NOT_A_NUMBER);
  return table;
}

template <typename V, typename Entries> static OPGEN_INLINE V lookup(Int at, Entries entries) {
  static constexpr auto table = with_fill<V>(entries());
  constexpr int N = decltype(entries())::SIZE;
  return table.entries[at < -N || at >= N ? N : int(at) + (at < 0 ? N : 0)];
}

// The floats of a byte or less. A code is the bits without the sign, and HIGHEST is that of the
// largest number, at which they saturate.
template <int EXPONENT_BITS, int MANTISSA_BITS, unsigned HIGHEST, unsigned NAN_CODE>
struct Minifloat {
  unsigned char bits;
  static constexpr int SIGN = EXPONENT_BITS + MANTISSA_BITS, SPARE = 23 - MANTISSA_BITS;
  static constexpr unsigned REBIAS = (128u - (1u << (EXPONENT_BITS - 1))) << 23;
  static constexpr unsigned LEAST_NORMAL = REBIAS + (1u << 23);

  static OPGEN_INLINE unsigned encode(float x) {
    const float size = fmin(fabs(x), __uint_as_float((HIGHEST << SPARE) + REBIAS));
    const unsigned binade = __float_as_uint(fmax(size, __uint_as_float(LEAST_NORMAL))) & 0x7f800000;
    // The last place of this power of two is the format's, so the addition does the rounding.
    const unsigned big = binade + (SPARE << 23);
    const unsigned steps = __float_as_uint(size + __uint_as_float(big)) - big;
    const unsigned sign = __float_as_uint(x) >> 31 << SIGN;
    if (x != x) return NAN_CODE ? sign | NAN_CODE : 0;
    return sign | (steps + ((binade - LEAST_NORMAL) >> SPARE));
  }

  // Through a float whose last bit records whether any were dropped, so it rounds only once.
  static OPGEN_INLINE unsigned encode(double x) {
    const Int bits = __double_as_longlong(x), dropped = (Int(1) << 29) - 1;
    const float odd = float(__longlong_as_double((bits | ((bits & dropped) + dropped)) & ~dropped));
    return x == x ? encode(odd) : NAN_CODE ? unsigned(bits < 0) << SIGN | NAN_CODE : 0;
  }

  static OPGEN_INLINE float decode(unsigned bits) {
    const unsigned code = bits & ((1u << SIGN) - 1);
    const float normal = __uint_as_float((code << SPARE) + REBIAS);
    // A subnormal lacks the leading 1, and has the exponent of the least normal number.
    const float size = fmin(normal, fma(normal, 2.0f, -__uint_as_float(LEAST_NORMAL)));
    const unsigned beyond = code == HIGHEST + 1 && code != NAN_CODE ? 0x7f800000 : 0x7fc00000;
    return __uint_as_float((code > HIGHEST ? beyond : __float_as_uint(size)) | bits >> SIGN << 31);
  }
};

using Float8E4M3 = Minifloat<4, 3, 0x7e, 0x7f>;
using Float8E5M2 = Minifloat<5, 2, 0x7b, 0x7e>;
using Float4E2M1 = Minifloat<2, 1, 0x7, 0>;

OPGEN_INLINE __half to_half(float x) { return __float2half_rn(x); }
OPGEN_INLINE __half to_half(double x) { return __double2half(x); }
OPGEN_INLINE __nv_bfloat16 to_bfloat16(float x) { return __float2bfloat16_rn(x); }
OPGEN_INLINE __nv_bfloat16 to_bfloat16(double x) { return __double2bfloat16(x); }

// Rounds to a storage type and carries on. `type` is a constant once this is inlined.
template <typename Real> OPGEN_INLINE Real cast(Real x, DType type) {
  if (type == DType::float16) return __half2float(to_half(x));
  if (type == DType::bfloat16) return __bfloat162float(to_bfloat16(x));
  if (type == DType::float8_e4m3fn) return Float8E4M3::decode(Float8E4M3::encode(x));
  if (type == DType::float8_e5m2) return Float8E5M2::decode(Float8E5M2::encode(x));
  return type == DType::float32 ? Real(float(x)) : x;
}

template <typename To, typename From> OPGEN_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

OPGEN_INLINE bool sign_bit(float x) { return __float_as_int(x) < 0; }
OPGEN_INLINE bool sign_bit(double x) { return __double_as_longlong(x) < 0; }

// The exponent of the nearest power of two from 2^-127 to 2^127, plus 127. A tie goes up.
OPGEN_INLINE int exponent_code(float x) {
  return x < 0x1.8p-127f ? 0 : (__float_as_int(fmin(x, 0x1p127f)) + (1 << 22)) >> 23;
}

OPGEN_INLINE int exponent_code(double x) {
  return int((__double_as_longlong(clip(x, 0x1p-127, 0x1p127)) + (Int(1) << 51)) >> 52) - 896;
}

// In a format of 16 bits or fewer, every NaN has the same bits but for its sign.
template <typename Real> OPGEN_INLINE Int to_bits(Real x, DType type) {
  const int sign = sign_bit(x) << 15;
  switch (type) {
    case DType::float16: return x != x ? sign | 0x7e00 : bit_cast<unsigned short>(to_half(x));
    case DType::bfloat16: return x != x ? sign | 0x7fc0 : bit_cast<unsigned short>(to_bfloat16(x));
    case DType::float32: return __float_as_uint(float(x));
    case DType::float8_e4m3fn: return Float8E4M3::encode(x);
    case DType::float8_e5m2: return Float8E5M2::encode(x);
    case DType::float4_e2m1fn: return Float4E2M1::encode(x);
    case DType::float8_e8m0fnu: return x >= Real(0) ? exponent_code(x) : 0xff;
    default: return __double_as_longlong(double(x));
  }
}

template <typename Real> OPGEN_INLINE Real from_bits(Int bits, DType type) {
  const unsigned low = unsigned(bits), byte = low & 0xff;
  switch (type) {
    case DType::float16: return __half2float(bit_cast<__half>(static_cast<unsigned short>(low)));
    case DType::bfloat16: return __uint_as_float(low << 16);
    case DType::float32: return __uint_as_float(low);
    case DType::float8_e4m3fn: return Float8E4M3::decode(low);
    case DType::float8_e5m2: return Float8E5M2::decode(low);
    case DType::float4_e2m1fn: return Float4E2M1::decode(low);
    // With the top bit of a mantissa, these two are 2^-127 and NaN.
    case DType::float8_e8m0fnu:
      return __uint_as_float(byte << 23 | (byte == 0 || byte == 0xff) << 22);
    default: return Real(__longlong_as_double(bits));
  }
}

OPGEN_INLINE bool is_signed(DType type) { return type <= DType::int64; }
OPGEN_INLINE int bits_of(DType type) { return 8 << (int(type) - int(DType::int8)) % 4; }

OPGEN_INLINE Int cast(Int a, DType type) {
  const int spare = 64 - bits_of(type);
  const unsigned long long shifted = static_cast<unsigned long long>(a) << spare;
  return is_signed(type) ? Int(shifted) >> spare : Int(shifted >> spare);
}

// Truncates and saturates. NaN becomes 0.
template <typename Real> OPGEN_INLINE Int to_int(Real x, DType type) {
  const int spare = 64 - bits_of(type);
  const Int high = INT_HIGHEST >> (is_signed(type) || spare == 0 ? spare : spare - 1);
  const Int low = is_signed(type) ? -high - 1 : 0;
  return x != x ? 0 : x >= Real(high) ? high : x <= Real(low) ? low : Int(x);
}

}  // namespace opgen

#endif
