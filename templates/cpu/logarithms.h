// Logarithms and powers.
#ifndef OPGEN_LOGARITHMS_H
#define OPGEN_LOGARITHMS_H

#include "exponentials.h"

namespace opgen {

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

// y where a is positive and finite, else the logarithm of a, which is not negative.
OPGEN_INLINE Real with_log_ends(Real y, Real a) {
  return where(a == Real(0), Real(-INF), where(a < Real(INF), y, a));
}

// The same, for any x.
OPGEN_INLINE Real with_log_limits(Real y, Real x) { return nan_where(x < Real(0), with_log_ends(y, x)); }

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

namespace detail {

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
  low = fma(exponent, Real(LN2[1]), first.low + both.low + low);
  // The low word is 2e-4 of the other at most. Only float64's range makes that too much for exp.
  return SINGLE ? Sum{both.high, low} : exact_sum(both.high, low);
}

}  // namespace detail

OPGEN_INLINE Real pow(Real x, Real y) {
  using namespace detail;
  Real a = abs(x), zero(0), one(1);
  Sum logarithm = long_log(a);
  Sum product = exact_product(y, with_log_ends(logarithm.high, a));
  Real high = at_most(at_least(product.high, -EXP_LIMIT), EXP_LIMIT);
  Real low = where(high == product.high, fma(y, logarithm.low, product.low), zero);
  Exponent exponent = nearest_exponent(high, LOG2_E, EXPONENT_BIAS);
  Real r = fma(exponent.n, Real(-LN2[0]), high) + fma(exponent.n, Real(-LN2[1]), low);
  Real size = apply_exponent(reduced_expm1(r) + one, exponent, high);
  size = where((a == one) | (y == zero), one, size);

  Real half = y * Real(0.5);
  Bool whole = rint(y) == y, odd = whole & (rint(half) != half);
  Real result = where(odd, copysign(size, x), size);
  return where((x < zero) & (a < Real(INF)) & !whole, Real(NOT_A_NUMBER), result);
}

}  // namespace opgen

#endif
