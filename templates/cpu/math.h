// Elementary functions of Real, within 4 ULP, with NumPy's results at special values.
// The common ones are free of branches, so that the compiler merges, hoists and drops them.
#ifndef OPGEN_MATH_H
#define OPGEN_MATH_H

#include "polynomials.h"
#include "simd.h"

namespace opgen {

OPGEN_INLINE Bool isnan(Real x) { return x != x; }
OPGEN_INLINE Bool isinf(Real x) { return abs(x) == Real(INF); }
OPGEN_INLINE Bool isfinite(Real x) { return abs(x) < Real(INF); }
OPGEN_INLINE Real sqrt(Real x) { return Real(detail::square_root(x.v)); }
OPGEN_INLINE Real rsqrt(Real x) { return Real(1) / sqrt(x); }

// ---- Rare functions: the C library, lane by lane

#define OPGEN_UNARY_LANES(name)                                        \
  namespace detail {                                                   \
  OPGEN_OUTLINE Floats name##_lanes(Floats x) {                        \
    for (int i = 0; i < LANES; ++i) x[i] = OPGEN_LIBM(name)(x[i]);     \
    return x;                                                          \
  }                                                                    \
  }
#define OPGEN_UNARY(name) \
  OPGEN_UNARY_LANES(name) \
  OPGEN_INLINE Real name(Real x) { return Real(detail::name##_lanes(x.v)); }
#define OPGEN_BINARY(name)                                               \
  namespace detail {                                                     \
  OPGEN_OUTLINE Floats name##_lanes(Floats a, Floats b) {                \
    for (int i = 0; i < LANES; ++i) a[i] = OPGEN_LIBM(name)(a[i], b[i]); \
    return a;                                                            \
  }                                                                      \
  }                                                                      \
  OPGEN_INLINE Real name(Real a, Real b) { return Real(detail::name##_lanes(a.v, b.v)); }

OPGEN_UNARY_LANES(sin)
OPGEN_UNARY_LANES(cos)
OPGEN_UNARY(tan)
OPGEN_UNARY(asin)
OPGEN_UNARY(acos)
OPGEN_UNARY(atan)
OPGEN_UNARY(sinh)
OPGEN_UNARY(cosh)
OPGEN_UNARY(asinh)
OPGEN_UNARY(acosh)
OPGEN_UNARY(atanh)
OPGEN_BINARY(atan2)
OPGEN_BINARY(hypot)

#undef OPGEN_UNARY_LANES
#undef OPGEN_UNARY
#undef OPGEN_BINARY

// ---- Building blocks

namespace detail {

constexpr double LOG_2 = 0.6931471805599453;
constexpr double LOG2_E = 1.4426950408889634;
constexpr double ROOT_PI = 1.772453850905516;
constexpr double MANTISSA_SCALE = Word(1) << MANTISSA_BITS;

// Adding this rounds to an integer, and leaves the integer in the last bits of the sum.
constexpr double ROUNDER = 1.5 * MANTISSA_SCALE;

// No single power of two spans exp's range, subnormals included, so 2^n is applied in two factors.
// Past EXP_LIMIT results are inf, or 0 by a margin that spares the CPU its slow subnormal path.
constexpr int HEADROOM = SINGLE ? 64 : 128;
constexpr double HEADROOM_SCALE = SINGLE ? 0x1p64 : 0x1p128;
constexpr double EXP_LIMIT = SINGLE ? 128 : 784;

// Below minus this, exp(x) vanishes beside 1.
constexpr double SATURATION = SINGLE ? 20 : 40;

template <int I = 0, int N>
OPGEN_INLINE Real polynomial(Real x, const Scalar (&coefficients)[N], double scale = 1) {
  Real first(coefficients[I] * scale);
  if constexpr (I == N - 1) return first;
  else return fma(polynomial<I + 1>(x, coefficients, scale), x, first);
}

// a * b + c, keeping the product's last bits when the sum cancels, with or without hardware FMA.
OPGEN_INLINE Real exact_fma(Real a, Real b, Real c) {
  if constexpr (HAS_FMA) return fma(a, b, c);
  constexpr Word UPPER_HALF = ~Word(0) << (MANTISSA_BITS / 2 + 1);
  Real a_high = from_bits(bits(a) & UPPER_HALF), a_low = a - a_high;
  Real b_high = from_bits(bits(b) & UPPER_HALF), b_low = b - b_high;
  Real product = a * b;
  Real error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low;
  return (product + c) + error;
}

// These keep a NaN in x.
OPGEN_INLINE Real at_least(Real x, double low) { return Real(larger(Real(low).v, x.v)); }
OPGEN_INLINE Real at_most(Real x, double high) { return Real(smaller(Real(high).v, x.v)); }

OPGEN_INLINE Real by_sign(Real x, Real negative, Real positive) {
  return Real(select(Mask(x.v), negative.v, positive.v));
}

OPGEN_INLINE Real negative_abs(Real x) { return from_bits(bits(x) | SIGN_BIT); }

// n = rint(x * factor), and the bits of 2^(n + offset).
struct Exponent {
  Real n;
  Words power;
};

OPGEN_INLINE Exponent nearest_exponent(Real x, double factor, int offset) {
  Real rounder(ROUNDER + EXPONENT_BIAS + offset);
  Real sum = fma(x, Real(factor), rounder);
  return {sum - rounder, bits(sum) << MANTISSA_BITS};
}

OPGEN_INLINE Real subtract_ln2s(Real x, Real n) {
  return fma(n, Real(-LN2[1]), fma(n, Real(-LN2[0]), x));
}

// These three are for |r| <= ln(2) / 2.
OPGEN_INLINE Real reduced_exp(Real r) { return fma(polynomial(r, EXP_P), r, Real(1)); }
OPGEN_INLINE Real reduced_expm1(Real r) { return fma(r * r, polynomial(r, EXPM1_P), r); }

// exp(r) / HEADROOM_SCALE. It takes expm1's polynomial, which in float32 is one term longer,
// because its users add errors of their own.
OPGEN_INLINE Real lowered_exp(Real r) {
  constexpr double SCALE = 1 / HEADROOM_SCALE;
  return fma(fma(polynomial(r, EXPM1_P, SCALE), r, Real(SCALE)), r, Real(SCALE));
}

// y * 2^n, for an exponent with the sign of x and an offset of EXPONENT_BIAS.
OPGEN_INLINE Real apply_exponent(Real y, Exponent exponent, Real x) {
  Real last = by_sign(x, Real(1 / HEADROOM_SCALE), Real(HEADROOM_SCALE));
  return y * from_bits(exponent.power - bits(last)) * last;
}

// This cannot overflow, so one of the two factors is a constant.
OPGEN_INLINE Real exp_of_negative(Real x) {
  x = at_least(x, -EXP_LIMIT);
  Exponent exponent = nearest_exponent(x, LOG2_E, HEADROOM);
  return lowered_exp(subtract_ln2s(x, exponent.n)) * from_bits(exponent.power);
}

// sigmoid(-|x|). It is at most 1/2, so its complement is as accurate.
OPGEN_INLINE Real sigmoid_tail(Real x) {
  Real e = exp_of_negative(negative_abs(x));
  return e / (e + Real(1));
}

}  // namespace detail

// ---- Exponentials

OPGEN_INLINE Real exp(Real x) {
  using namespace detail;
  Real bounded = at_most(at_least(x, -EXP_LIMIT), EXP_LIMIT);
  Exponent exponent = nearest_exponent(bounded, LOG2_E, EXPONENT_BIAS);
  return apply_exponent(reduced_exp(subtract_ln2s(bounded, exponent.n)), exponent, x);
}

// The bits of exp(x), for x <= 0 or NaN, without the steps that guard against overflow.
OPGEN_INLINE Real exp_nonpositive(Real x) {
  using namespace detail;
  constexpr double SCALE = 1 / HEADROOM_SCALE;
  Real bounded = at_least(x, -EXP_LIMIT);
  Exponent exponent = nearest_exponent(bounded, LOG2_E, HEADROOM);
  Real r = subtract_ln2s(bounded, exponent.n);
  return fma(polynomial(r, EXP_P, SCALE), r, Real(SCALE)) * from_bits(exponent.power);
}

OPGEN_INLINE Real exp2(Real x) {
  using namespace detail;
  Real bounded = at_most(at_least(x, -EXP_LIMIT * LOG2_E), EXP_LIMIT * LOG2_E);
  Exponent exponent = nearest_exponent(bounded, 1, EXPONENT_BIAS);
  return apply_exponent(reduced_exp((bounded - exponent.n) * Real(LOG_2)), exponent, x);
}

OPGEN_INLINE Real expm1(Real x) {
  using namespace detail;
  Real bounded = at_most(at_least(x, -SATURATION), (EXPONENT_BIAS + 1.25) * LOG_2);
  // Half of the result is formed first, because 2^n overflows before the result does.
  Exponent exponent = nearest_exponent(bounded, LOG2_E, -1);
  Real power = from_bits(exponent.power);
  Real reduced = reduced_expm1(subtract_ln2s(bounded, exponent.n));
  Real half = fma(power, reduced, power - Real(0.5));
  return where(reduced == x, x, half + half);  // Keeps -0, and the last bit of a subnormal.
}

OPGEN_INLINE Real sigmoid(Real x) {
  Real tail = detail::sigmoid_tail(x);
  return detail::by_sign(x, tail, Real(1) - tail);
}

// sigmoid(x) * sigmoid(-x).
OPGEN_INLINE Real sigmoid_slope(Real x) {
  Real tail = detail::sigmoid_tail(x);
  return fma(-tail, tail, tail);
}

OPGEN_INLINE Real tanh(Real x) {
  using namespace detail;
  // With |x| = n ln(2) / 2 + r and c = r coth(r), exp(2 |x|) is 2^n (c + r) / (c - r).
  // The slope falls faster than the error of n ln(2) grows, so one term of ln(2) is enough.
  Real a = at_most(abs(x), SATURATION);
  Exponent exponent = nearest_exponent(a, 2 * LOG2_E, -1);
  Real r = fma(exponent.n, Real(-LOG_2 / 2), a), z = r * r;
  Real c = fma(z, polynomial(z, COTH_P), Real(1));
  Real m = from_bits(exponent.power) - Real(0.5);
  return from_bits(bits(fma(m, c + r, r) / fma(m, c + r, c)) | (bits(x) & SIGN_BIT));
}

// ---- The error function

OPGEN_INLINE Real erf(Real x) {
  using namespace detail;
  Real a = at_most(abs(x), SINGLE ? 4 : 6);
  Real log_erfc = -fma(a, polynomial(a, ERF_P) / polynomial(a, ERF_Q), a);
  Exponent exponent = nearest_exponent(log_erfc, LOG2_E, 0);
  Real power = from_bits(exponent.power);
  // As in tanh, one term of ln(2) is enough.
  Real reduced = reduced_expm1(fma(exponent.n, Real(-LOG_2), log_erfc));
  return copysign(fma(power, reduced, power - Real(1)), x);
}

namespace detail {

constexpr double ROOT_HALF = 0.7071067811865476;

// exp(-u^2), where u is |x|, or |x| / sqrt(2) if the square is HALVED.
template <bool HALVED> struct Bell {
  static constexpr double SCALE = 1 / HEADROOM_SCALE;
  Real u, excess, power;

  OPGEN_INLINE explicit Bell(Real x) {
    Real a = at_most(abs(x), (SINGLE ? 11.25 : 28) / (HALVED ? ROOT_HALF : 1));
    Real b = HALVED ? a * Real(0.5) : a;
    Exponent exponent = nearest_exponent(a * b, -LOG2_E, HEADROOM);
    // The square is reduced before it is rounded: exp would magnify that error by u^2.
    Real r = fma(exponent.n, Real(-LN2[1]), exact_fma(-a, b, exponent.n * Real(-LN2[0])));
    u = HALVED ? a * Real(ROOT_HALF) : a;
    excess = reduced_expm1(r), power = from_bits(exponent.power);
  }

  OPGEN_INLINE Real value() const { return fma(excess, Real(SCALE), Real(SCALE)) * power; }

  // erfc(u). P / Q is a small correction, so the rounding errors of both hardly count.
  OPGEN_INLINE Real tail() const {
    Real p = polynomial(u, ERFC_P), q = polynomial(u, ERFC_Q);
    if constexpr (!HAS_FMA) p = p / q, q = Real(1);  // A second division spares three roundings.
    return fma(excess, q, q) / fma(u, fma(q, Real(ROOT_PI), -p), q) * Real(SCALE) * power;
  }
};

}  // namespace detail

OPGEN_INLINE Real erfc(Real x) {
  Real tail = detail::Bell<false>(x).tail();
  return detail::by_sign(x, Real(2) - tail, tail);
}

// erfc(-x / sqrt(2)) and exp(-x^2 / 2), which share one exponential.
OPGEN_INLINE Real twice_normal_cdf(Real x) {
  Real tail = detail::Bell<true>(x).tail();
  return detail::by_sign(x, tail, Real(2) - tail);
}

OPGEN_INLINE Real gaussian(Real x) { return detail::Bell<true>(x).value(); }

// ---- Logarithms

namespace detail {

constexpr Word MANTISSA_MASK = (Word(1) << MANTISSA_BITS) - 1;

// x = 2^exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
struct Factors {
  Real exponent, mantissa;
};

OPGEN_INLINE Factors factor_normal(Real x, Real bias) {
  Words root_half = bits(Real(0.7071067811865476));
  Words shifted = bits(x) + (bits(Real(1)) - root_half);
  Real exponent = from_bits((shifted >> MANTISSA_BITS) | bits(Real(ROUNDER)));
  return {exponent - bias, from_bits((shifted & MANTISSA_MASK) + root_half)};
}

OPGEN_INLINE Factors factor(Real x) {
  constexpr double BIAS = ROUNDER + EXPONENT_BIAS;
  Bool subnormal = x < Real(SINGLE ? 0x1p-126 : 0x1p-1022);
  return factor_normal(where(subnormal, x * Real(MANTISSA_SCALE), x),
                       where(subnormal, Real(BIAS + MANTISSA_BITS), Real(BIAS)));
}

// log(1 + f) = 2 atanh(s), for s = f / (2 + f). Since 2 s = f - s f, the leading term is exact.
OPGEN_INLINE Real reduced_log1p(Real f) {
  Real s = f / (f + Real(2)), z = s * s;
  return fma(s, fma(z, polynomial(z, LOG_P), -f), f);
}

// y where x is positive and finite, else the logarithm of x.
OPGEN_INLINE Real with_log_limits(Real y, Real x) {
  return nan_where(x < Real(0), where(x == Real(0), Real(-INF), where(x < Real(INF), y, x)));
}

}  // namespace detail

OPGEN_INLINE Real log(Real x) {
  using namespace detail;
  auto [exponent, mantissa] = factor(x);
  return with_log_limits(fma(exponent, Real(LOG_2), reduced_log1p(mantissa - Real(1))), x);
}

OPGEN_INLINE Real log2(Real x) {
  using namespace detail;
  auto [exponent, mantissa] = factor(x);
  return with_log_limits(fma(reduced_log1p(mantissa - Real(1)), Real(LOG2_E), exponent), x);
}

OPGEN_INLINE Real log1p(Real x) {
  using namespace detail;
  Real sum = x + Real(1);
  auto [exponent, mantissa] = factor_normal(sum, Real(ROUNDER + EXPONENT_BIAS));
  // The mantissa is formed again from x, to recover what the sum lost. The scale is
  // 4 / 2^exponent, because 1 / 2^exponent can be subnormal.
  Real scale = from_bits(bits(Real(4)) + bits(mantissa) - bits(sum));
  Real f = fma(x, scale, scale - Real(4)) * Real(0.25);
  Real y = with_log_limits(fma(exponent, Real(LOG_2), reduced_log1p(f)), sum);
  return from_bits(bits(y) | (bits(x) & SIGN_BIT));  // For -0.
}

OPGEN_INLINE Real xlogy(Real x, Real y) {
  return where((x == Real(0)) & (y == y), Real(0), x * log(y));
}

// Where the two terms cancel, the error is a few ULP of the larger argument, as NumPy's is.
OPGEN_INLINE Real logaddexp(Real a, Real b) {
  using namespace detail;
  // Equal infinities have no difference. A NaN in either reaches the result through e.
  Real e = exp_of_negative(negative_abs(where(a == b, Real(0), a - b)));
  // log1p for [0, 1], which needs no more reduction than this.
  Bool upper = e > Real(0.41421356237309503);
  Real rest = reduced_log1p(where(upper, fma(e, Real(0.5), Real(-0.5)), e));
  return Real(larger(a.v, b.v)) + (rest + where(upper, Real(LOG_2), Real(0)));
}

// ---- Powers

namespace detail {

// A number of twice the precision.
struct Sum {
  Real high, low;
};

// Exact when a is 0, or no smaller than b.
OPGEN_INLINE Sum exact_sum(Real a, Real b) { return {a + b, b - ((a + b) - a)}; }
OPGEN_INLINE Sum exact_product(Real a, Real b) { return {a * b, exact_fma(a, b, -(a * b))}; }

// The series of reduced_log1p, with its first two terms carried at twice the precision.
OPGEN_INLINE Sum long_log(Real x) {
  auto [exponent, mantissa] = factor(x);
  Real one(1), f = mantissa - one;
  Sum divisor = exact_sum(Real(2), f);
  Real inverse = one / divisor.high, s = f * inverse;
  Real s_low = fma(-s, divisor.low, exact_fma(-s, divisor.high, f)) * inverse;

  auto [z, z_low] = exact_product(s, s);
  Sum cube = exact_product(z, s);
  Sum second = exact_product(cube.high, Real(TWO_THIRDS[0]));
  Real low = fma(fma(z_low, s, cube.low), Real(TWO_THIRDS[0]), second.low);
  low = fma(s_low + s_low, fma(z, z, z) + one, low);
  low = fma(cube.high, fma(z, polynomial(z, LONG_LOG_P), Real(TWO_THIRDS[1])), low);

  Sum first = exact_sum(exponent * Real(LN2[0]), s + s);
  Sum both = exact_sum(first.high, second.high);
  return exact_sum(both.high, fma(exponent, Real(LN2[1]), first.low + both.low + low));
}

}  // namespace detail

OPGEN_INLINE Real pow(Real x, Real y) {
  using namespace detail;
  Real a = abs(x), zero(0), one(1);
  Sum logarithm = long_log(a);
  Sum product = exact_product(y, with_log_limits(logarithm.high, a));
  Real high = at_most(at_least(product.high, -EXP_LIMIT), EXP_LIMIT);
  Real low = where(high == product.high, fma(y, logarithm.low, product.low), zero);
  Exponent exponent = nearest_exponent(high, LOG2_E, EXPONENT_BIAS);
  Real r = fma(exponent.n, Real(-LN2[0]), high) + fma(exponent.n, Real(-LN2[1]), low);
  Real size = apply_exponent(reduced_expm1(r) + one, exponent, high);
  size = where((a == one) & (y == y), one, size);

  Bool whole = rint(y) == y;
  Bool odd = whole & (rint(y * Real(0.5)) * Real(2) != y);
  Real result = from_bits(bits(size) | (bits(x) & Words(odd.v) & SIGN_BIT));
  result = nan_where((x < zero) & (a < Real(INF)) & !whole, result);
  return where((y == zero) | (x == one), one, result);
}

// ---- Sine and cosine

namespace detail {

// Up to here three terms of pi / 2 reduce accurately, even next to a zero.
constexpr double TRIGONOMETRIC_LIMIT = SINGLE ? 0x1p17 : 0x1p30;

// sin(a + quarter_turns * pi / 2). The sine and cosine of one angle share all but the last step.
OPGEN_INLINE Real shifted_sin(Real a, Word quarter_turns) {
  Real sum = fma(a, Real(0.6366197723675814), Real(ROUNDER)), n = sum - Real(ROUNDER);
  Real r = exact_fma(n, Real(-HALF_PI[1]), exact_fma(n, Real(-HALF_PI[0]), a));
  r = fma(n, Real(-HALF_PI[2]), r);
  Real z = r * r;
  Real sine = fma(r * z, polynomial(z, SIN_P), r);
  Real cosine = fma(z, polynomial(z, COS_P), Real(1));
  Words quadrant = bits(sum) + quarter_turns;
  Real y = by_sign(from_bits(quadrant << (OPGEN_REAL_BITS - 1)), cosine, sine);
  return from_bits(bits(y) ^ ((quadrant << (OPGEN_REAL_BITS - 2)) & SIGN_BIT));
}

}  // namespace detail

OPGEN_INLINE Real sin(Real x) {
  using namespace detail;
  Real y = from_bits(bits(shifted_sin(abs(x), 0)) ^ (bits(x) & SIGN_BIT));
  Bool huge = abs(x) > Real(TRIGONOMETRIC_LIMIT);
  return __builtin_expect(any(huge), 0) ? where(huge, Real(sin_lanes(x.v)), y) : y;
}

OPGEN_INLINE Real cos(Real x) {
  using namespace detail;
  Real y = shifted_sin(abs(x), 1);
  Bool huge = abs(x) > Real(TRIGONOMETRIC_LIMIT);
  return __builtin_expect(any(huge), 0) ? where(huge, Real(cos_lanes(x.v)), y) : y;
}

}  // namespace opgen

#endif
