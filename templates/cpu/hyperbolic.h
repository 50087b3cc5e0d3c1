// sinh and cosh, and the inverses of the hyperbolic functions.
#ifndef OPGEN_HYPERBOLIC_H
#define OPGEN_HYPERBOLIC_H

#include "logarithms.h"

namespace opgen {

namespace detail {

// Beyond this, 1 vanishes beside a number, whose square is still in range.
constexpr double VAST = 0x1p60;

// exp(|x|) / 2 = (less_one + 1) * factor. Since exp overflows before its half does, a large |x| gives
// up 1, which is exact, to the factor. By then exp(-|x|) is too small to count.
struct HalfExp {
  Real less_one, factor;
};

OPGEN_INLINE HalfExp half_exp(Real x) {
  Bool large = abs(x) > Real(64);
  return {expm1(abs(x) - to_real(large)), where(large, Real(2.718281828459045 / 2), Real(0.5))};
}

// log(1 + excess), which for a vast `a` is log(2 a).
OPGEN_INLINE Real hyperbolic_angle(Real a, Real excess) {
  Bool vast = a > Real(VAST);
  return log1p(where(vast, a, excess)) + where(vast, Real(LOG_2), Real(0));
}

}  // namespace detail

OPGEN_INLINE Real sinh(Real x) {
  using namespace detail;
  HalfExp half = half_exp(x);
  Real bounded = at_most(half.less_one, VAST);
  return copysign((half.less_one + bounded / (bounded + Real(1))) * half.factor, x);
}

OPGEN_INLINE Real cosh(Real x) {
  using namespace detail;
  HalfExp half = half_exp(x);
  Real power = half.less_one + Real(1);
  return (power + Real(1) / power) * half.factor;
}

OPGEN_INLINE Real asinh(Real x) {
  Real a = abs(x), one(1);
  return copysign(detail::hyperbolic_angle(a, a + a * a / (sqrt(fma(a, a, one)) + one)), x);
}

OPGEN_INLINE Real acosh(Real x) {
  using namespace detail;
  Real t = x - Real(1);
  return nan_where(t < Real(0), hyperbolic_angle(x, t + sqrt(fma(t, t, t + t))));
}

OPGEN_INLINE Real atanh(Real x) {
  Real a = abs(x);
  return copysign(log1p((a + a) / (Real(1) - a)) * Real(0.5), x);
}

}  // namespace opgen

#endif
