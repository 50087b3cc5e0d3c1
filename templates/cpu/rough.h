// The ROUGH forms of functions, for float32. Each is within 4e-5 of its value.
#ifndef OPGEN_ROUGH_H
#define OPGEN_ROUGH_H

#include "exponents.h"
#include "memory.h"

namespace opgen::rough {

// 2^t. Unless it MAY_OVERFLOW, t is below 60.
template <bool MAY_OVERFLOW = false> OPGEN_INLINE Real exp2(Real t) {
  using namespace detail;
#ifdef OPGEN_AVX512
  Real f;  // t - floor(t), and 0 for an infinity. The scaling takes the floor of t itself.
  __asm__("vreduceps $9, %1, %0" : "=v"(f.v) : "v"(t.v));
  return Real(times_power_of_two(fma(polynomial(f, ROUGH_EXP2_P), f, Real(1)).v, t.v));
#else
  constexpr double LIMIT = EXP_LIMIT * LOG2_E, SCALE = MAY_OVERFLOW ? 1 : LOWERED;
  t = at_least(MAY_OVERFLOW ? at_most(t, LIMIT) : t, -LIMIT);
  const Real n = floor(t), f = t - n, y = fma(polynomial(f, ROUGH_EXP2_P, SCALE), f, Real(SCALE));
  const Real biased = n + Real(ROUNDER + EXPONENT_BIAS + (MAY_OVERFLOW ? EXPONENT_BIAS : HEADROOM));
  const Exponent exponent = {n, bits(biased) << MANTISSA_BITS};
  return MAY_OVERFLOW ? apply_exponent(y, exponent, t) : raise(y, exponent);
#endif
}

template <bool MAY_OVERFLOW = false> OPGEN_INLINE Real exp(Real x) {
  return exp2<MAY_OVERFLOW>(x * Real(detail::LOG2_E));
}

OPGEN_INLINE Real sigmoid(Real x) {
  const Real e = exp(detail::at_most(x, detail::SATURATION));
  return e / (e + Real(1));
}

OPGEN_INLINE Real gaussian(Real x) { return exp2(x * x * Real(-0.5 * detail::LOG2_E)); }

// erfc(-x / sqrt(2)), or half of that.
template <bool HALVED = false> OPGEN_INLINE Real twice_normal_cdf(Real x) {
  using namespace detail;
#if defined(OPGEN_AVX512) && OPGEN_REAL_BITS == 32
  // Its logarithm is a cubic on each of 32 pieces, whose coefficients fit in registers.
  x = at_most(at_least(x, -15.3), 5.5);
  const Mask piece = Mask(fma(x, Real(1.5), Real(ROUNDER)).v);
  const auto of_piece = [piece](const Scalar(&all)[32], Scalar less = 0) OPGEN_INLINED {
    return Real(pick_from_pair(read<Floats>(all) - less, read<Floats>(all + LANES) - less, piece));
  };
  const Real slope = fma(fma(of_piece(PIECES_3), x, of_piece(PIECES_2)), x, of_piece(PIECES_1));
  return rough::exp2(fma(slope, x, of_piece(PIECES_0, HALVED)));
#else
  constexpr double SCALE = HALVED ? 0.5 : 1;
  const Real a = at_most(abs(x), 16);
  const Real tail = polynomial(a, ROUGH_NORMAL_P, SCALE) / polynomial(a, ROUGH_NORMAL_Q) * rough::gaussian(a);
  return by_sign(x, tail, Real(2 * SCALE) - tail);
#endif
}

}  // namespace opgen::rough

#endif
