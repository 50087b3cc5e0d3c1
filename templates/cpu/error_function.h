// erf, erfc and the normal distribution.
#ifndef OPGEN_ERROR_FUNCTION_H
#define OPGEN_ERROR_FUNCTION_H

#include "exponentials.h"

namespace opgen {

OPGEN_FUNCTION Real erf(Real x) {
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

OPGEN_FUNCTION Real erfc(Real x) {
  Real tail = detail::Bell<false>(x).tail();
  return detail::by_sign(x, Real(2) - tail, tail);
}

// erfc(-x / sqrt(2)) and exp(-x^2 / 2), which share one exponential.
OPGEN_FUNCTION Real twice_normal_cdf(Real x) {
  Real tail = detail::Bell<true>(x).tail();
  return detail::by_sign(x, tail, Real(2) - tail);
}

OPGEN_FUNCTION Real gaussian(Real x) { return detail::Bell<true>(x).value(); }

}  // namespace opgen

#endif
