// The trigonometric functions, their inverses, and hypot.
#ifndef OPGEN_TRIGONOMETRY_H
#define OPGEN_TRIGONOMETRY_H

#include "approximation.h"

namespace opgen {

namespace detail {

constexpr double PI = 3.141592653589793;

// Up to here three terms of pi / 2 reduce accurately, even next to a zero. Beyond it, libm does.
constexpr double TRIGONOMETRIC_LIMIT = SINGLE ? 0x1p17 : 0x1p30;

#define OPGEN_BY_LANES(name)                                       \
  OPGEN_OUTLINE Floats name##_lanes(Floats x) {                    \
    for (int i = 0; i < LANES; ++i) x[i] = OPGEN_LIBM(name)(x[i]); \
    return x;                                                      \
  }
OPGEN_BY_LANES(sin)
OPGEN_BY_LANES(cos)
OPGEN_BY_LANES(tan)
#undef OPGEN_BY_LANES

template <Floats (*EXACT)(Floats)> OPGEN_INLINE Real unless_huge(Real y, Real x) {
  Bool huge = abs(x) > Real(TRIGONOMETRIC_LIMIT);
  return __builtin_expect(any(huge), 0) ? where(huge, Real(EXACT(x.v)), y) : y;
}

// a = n pi / 2 + r, with n in the last bits of `quadrant`.
struct Angle {
  Real r;
  Words quadrant;
};

OPGEN_INLINE Angle reduced_angle(Real a) {
  Real sum = fma(a, Real(2 / PI), Real(ROUNDER)), n = sum - Real(ROUNDER);
  Real r = exact_fma(n, Real(-HALF_PI[1]), exact_fma(n, Real(-HALF_PI[0]), a));
  return {fma(n, Real(-HALF_PI[2]), r), bits(sum)};
}

// r + r z P(z), for z = r^2.
template <int N> OPGEN_INLINE Real odd_series(Real r, Real z, const Scalar (&coefficients)[N]) {
  return fma(r * z, polynomial(z, coefficients), r);
}

// sin(a + quarter_turns * pi / 2). The sine and cosine of one angle share all but the last step.
OPGEN_INLINE Real shifted_sin(Real a, Word quarter_turns) {
  Angle angle = reduced_angle(a);
  Real z = angle.r * angle.r, cosine = fma(z, polynomial(z, COS_P), Real(1));
  Words quadrant = angle.quadrant + quarter_turns;
  Real y = by_sign(from_bits(quadrant << (OPGEN_REAL_BITS - 1)), cosine, odd_series(angle.r, z, SIN_P));
  return from_bits(bits(y) ^ ((quadrant << (OPGEN_REAL_BITS - 2)) & SIGN_BIT));
}

OPGEN_INLINE Real times_sign(Real y, Real x) { return from_bits(bits(y) ^ (bits(x) & SIGN_BIT)); }

// asin(a) for a up to 1/2. Beyond that it is half of acos(a), which is asin(sqrt((1 - a) / 2)).
OPGEN_INLINE Real reduced_asin(Real a, Bool beyond) {
  Real z = where(beyond, fma(a, Real(-0.5), Real(0.5)), a * a);
  return odd_series(where(beyond, sqrt(z), a), z, ASIN_P);
}

// atan(ratio) for a ratio in [0, 1], or if it is `inverted` the angle of its inverse.
OPGEN_INLINE Real reduced_atan(Real ratio, Bool inverted) {
  Real angle = odd_series(ratio, ratio * ratio, ATAN_P);
  return where(inverted, Real(PI / 2) - angle, angle);
}

}  // namespace detail

OPGEN_INLINE Real sin(Real x) {
  using namespace detail;
  return unless_huge<sin_lanes>(times_sign(shifted_sin(abs(x), 0), x), x);
}

OPGEN_INLINE Real cos(Real x) {
  using namespace detail;
  return unless_huge<cos_lanes>(shifted_sin(abs(x), 1), x);
}

OPGEN_INLINE Real tan(Real x) {
  using namespace detail;
  Angle angle = reduced_angle(abs(x));
  Real z = angle.r * angle.r, cotangent = fma(z, polynomial(z, COT_P), Real(1));  // times r
  Real odd = from_bits(angle.quadrant << (OPGEN_REAL_BITS - 1));
  Real y = by_sign(odd, -cotangent, angle.r) / by_sign(odd, angle.r, cotangent);
  return unless_huge<tan_lanes>(times_sign(y, x), x);
}

OPGEN_INLINE Real asin(Real x) {
  using namespace detail;
  Bool beyond = abs(x) > Real(0.5);
  Real angle = reduced_asin(abs(x), beyond);
  return times_sign(where(beyond, fma(angle, Real(-2), Real(PI / 2)), angle), x);
}

OPGEN_INLINE Real acos(Real x) {
  using namespace detail;
  Bool beyond = abs(x) > Real(0.5);
  Real angle = times_sign(reduced_asin(abs(x), beyond), x);
  return where(beyond, fma(angle, Real(2), by_sign(x, Real(PI), Real(0))), Real(PI / 2) - angle);
}

OPGEN_INLINE Real atan(Real x) {
  using namespace detail;
  Real a = abs(x);
  Bool steep = a > Real(1);
  return times_sign(reduced_atan(where(steep, Real(1) / a, a), steep), x);
}

OPGEN_INLINE Real atan2(Real y, Real x) {
  using namespace detail;
  Real rise = abs(y), run = abs(x);
  Bool steep = rise > run;
  Real ratio = where(steep, run, rise) / where(steep, rise, run);
  ratio = where(rise == run, to_real(run > Real(0)), ratio);  // For two zeros or two infinities.
  Real angle = reduced_atan(ratio, steep);
  return times_sign(by_sign(x, Real(PI) - angle, angle), y);
}

OPGEN_INLINE Real hypot(Real x, Real y) {
  using namespace detail;
  // Past FAR, either way, a power of two brings the squares back into range.
  constexpr double FAR = SINGLE ? 0x1p50 : 0x1p500, STEP = SINGLE ? 0x1p90 : 0x1p600;
  Real size(larger(abs(x).v, abs(y).v)), one(1);
  Real scale = where(size > Real(FAR), Real(1 / STEP), where(size < Real(1 / FAR), Real(STEP), one));
  Real a = x * scale, b = y * scale, inverse = from_bits(bits(one) + bits(one) - bits(scale));
  return where(isinf(x) | isinf(y), Real(INF), sqrt(a * a + b * b) * inverse);
}

}  // namespace opgen

#endif
