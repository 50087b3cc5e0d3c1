// Taking a power of two out of an exponential, and putting it back.
#ifndef OPGEN_EXPONENTS_H
#define OPGEN_EXPONENTS_H

#include "approximation.h"

namespace opgen::detail {

// No single power of two spans exp's range, subnormals included, so 2^n is applied in two factors.
// Past EXP_LIMIT results are inf, or 0 by a margin that spares the CPU its slow subnormal path.
constexpr int HEADROOM = SINGLE ? 64 : 128;
constexpr double HEADROOM_SCALE = SINGLE ? 0x1p64 : 0x1p128;
constexpr double EXP_LIMIT = SINGLE ? 128 : 784;

// Below minus this, exp(x) vanishes beside 1.
constexpr double SATURATION = SINGLE ? 20 : 40;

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

// For |r| <= ln(2) / 2.
OPGEN_INLINE Real reduced_expm1(Real r) { return fma(r * r, polynomial(r, EXPM1_P), r); }

// y * 2^n, for an exponent with the sign of x and an offset of EXPONENT_BIAS.
OPGEN_INLINE Real apply_exponent(Real y, Exponent exponent, Real x) {
  if constexpr (HAS_SCALING) return Real(times_power_of_two(y.v, exponent.n.v));
  Real last = by_sign(x, Real(1 / HEADROOM_SCALE), Real(HEADROOM_SCALE));
  return y * from_bits(exponent.power - bits(last)) * last;
}

// A result that cannot overflow has its first factor, this one, in its polynomial's coefficients.
constexpr double LOWERED = HAS_SCALING ? 1 : 1 / HEADROOM_SCALE;

// y / LOWERED * 2^n, for an exponent with an offset of HEADROOM.
OPGEN_INLINE Real raise(Real y, Exponent exponent) {
  if constexpr (HAS_SCALING) return Real(times_power_of_two(y.v, exponent.n.v));
  return y * from_bits(exponent.power);
}

}  // namespace opgen::detail

#endif
