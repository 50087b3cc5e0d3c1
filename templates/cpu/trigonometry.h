// The trigonometric and hyperbolic functions, and their inverses.
#ifndef OPGEN_TRIGONOMETRY_H
#define OPGEN_TRIGONOMETRY_H

#include "logarithms.h"

namespace opgen {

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

OPGEN_FUNCTION Real sin(Real x) {
  using namespace detail;
  Real y = from_bits(bits(shifted_sin(abs(x), 0)) ^ (bits(x) & SIGN_BIT));
  Bool huge = abs(x) > Real(TRIGONOMETRIC_LIMIT);
  return __builtin_expect(any(huge), 0) ? where(huge, Real(sin_lanes(x.v)), y) : y;
}

OPGEN_FUNCTION Real cos(Real x) {
  using namespace detail;
  Real y = shifted_sin(abs(x), 1);
  Bool huge = abs(x) > Real(TRIGONOMETRIC_LIMIT);
  return __builtin_expect(any(huge), 0) ? where(huge, Real(cos_lanes(x.v)), y) : y;
}

}  // namespace opgen

#endif
