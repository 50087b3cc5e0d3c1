// erf, erfc and the normal distribution.
#ifndef OPGEN_ERROR_FUNCTION_H
#define OPGEN_ERROR_FUNCTION_H

#include "exponentials.h"

namespace opgen {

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

constexpr double ROOT_PI = 1.772453850905516;
constexpr double ROOT_HALF_PI = 1.2533141373155003;

// exp(-a^2), or exp(-a^2 / 2) if the square is HALVED, where a is |x|.
template <bool HALVED> struct Bell {
  static constexpr double FACTOR = HALVED ? 0.5 : 1;
  Real a;
  Exponent exponent;

  OPGEN_INLINE explicit Bell(Real x)
      : a(at_most(abs(x), SINGLE ? (HALVED ? 16 : 11.25) : (HALVED ? 39.5 : 28))),
        exponent(nearest_exponent(a * a, -LOG2_E * FACTOR, HEADROOM)) {}

  // y * exp(-a^2 * FACTOR) * LOWERED / 2^n.
  OPGEN_INLINE Real times(Real y) const {
    // The square is reduced before it is rounded: exp would magnify that error by a^2.
    Real high = exact_fma(-a, a, exponent.n * Real(-LN2[0] / FACTOR));
    Real r = fma(exponent.n, Real(-LN2[1] / FACTOR), high);
    Real slope = fma(polynomial(r, EXPM1_P, FACTOR * FACTOR, FACTOR), r, Real(FACTOR));
    return fma(y * r, slope, y) * Real(LOWERED);
  }

  OPGEN_INLINE Real value() const { return raise(times(Real(1)), exponent); }

  // erfc(a), or erfc(a / sqrt(2)).
  OPGEN_INLINE Real tail() const { return raise(tail_fraction(), exponent); }

  OPGEN_INLINE Real tail_fraction() const {
    const auto [above, below] = tail_ratio();
    return times(above) / below;
  }

  // The tail over the value.
  OPGEN_INLINE Ratio tail_ratio() const {
    // P / Q is a small correction, so the rounding errors of both hardly count.
    Real p = polynomial(a, HALVED ? NORMAL_P : ERFC_P), q = polynomial(a, HALVED ? NORMAL_Q : ERFC_Q);
    if constexpr (!HAS_FMA) p = p / q, q = Real(1);  // A second division spares three roundings.
    return {q, fma(a, fma(q, Real(HALVED ? ROOT_HALF_PI : ROOT_PI), -p), q)};
  }
};

}  // namespace detail

OPGEN_INLINE Real erfc(Real x) {
  Real tail = detail::Bell<false>(x).tail();
  return detail::by_sign(x, Real(2) - tail, tail);
}

// erfc(-x / sqrt(2)) and exp(-x^2 / 2), which share one exponential.
template <Precision P = FINE> OPGEN_INLINE Real twice_normal_cdf(Real x) {
  if constexpr (P == ROUGH) return rough::twice_normal_cdf(x);
  Real tail = detail::Bell<true>(x).tail();
  return detail::by_sign(x, tail, Real(2) - tail);
}

template <Precision P = FINE> OPGEN_INLINE Real gaussian(Real x) {
  if constexpr (P == ROUGH) return rough::gaussian(x);
  return detail::Bell<true>(x).value();
}

}  // namespace opgen

#endif
