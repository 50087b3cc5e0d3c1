// What the elementary functions are built from.
#ifndef OPGEN_APPROXIMATION_H
#define OPGEN_APPROXIMATION_H

#include "polynomials.h"
#include "simd.h"

namespace opgen {

// A ROUGH function is right to 4e-5 of its value, which is plenty for a result of 16 bits. An op's
// code asks for LOOSE where nothing after the call magnifies its error. A kernel in which all those
// calls lead to such results defines OPGEN_SHORT_RESULTS.
enum Precision { FINE, ROUGH };
#ifdef OPGEN_SHORT_RESULTS
constexpr Precision LOOSE = ROUGH;
#else
constexpr Precision LOOSE = FINE;
#endif

OPGEN_INLINE Bool isnan(Real x) { return x != x; }
OPGEN_INLINE Bool isinf(Real x) { return abs(x) == Real(INF); }
OPGEN_INLINE Bool isfinite(Real x) { return abs(x) < Real(INF); }
OPGEN_INLINE Real sqrt(Real x) { return Real(detail::square_root(x.v)); }
OPGEN_INLINE Real rsqrt(Real x) { return Real(1) / sqrt(x); }

namespace detail {

constexpr double LOG_2 = 0.6931471805599453;
constexpr double LOG2_E = 1.4426950408889634;
constexpr double MANTISSA_SCALE = Word(1) << MANTISSA_BITS;

// Adding this rounds to an integer, and leaves the integer in the last bits of the sum.
constexpr double ROUNDER = 1.5 * MANTISSA_SCALE;

// scale * P(stretch * x). The coefficients take up both, exactly if they are powers of two.
template <int I = 0, int N>
OPGEN_INLINE Real polynomial(Real x, const Scalar (&coefficients)[N], double scale = 1, double stretch = 1) {
  Real first(coefficients[I] * scale);
  if constexpr (I == N - 1) return first;
  else if (I == N - 2 && coefficients[N - 1] * scale * stretch == 1) return x + first;
  else return fma(polynomial<I + 1>(x, coefficients, scale * stretch, stretch), x, first);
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

struct Ratio {
  Real above, below;
};

// A number of twice the precision.
struct Sum {
  Real high, low;
};

// Exact when a is 0, or no smaller than b.
OPGEN_INLINE Sum exact_sum(Real a, Real b) { return {a + b, b - ((a + b) - a)}; }
OPGEN_INLINE Sum exact_product(Real a, Real b) { return {a * b, exact_fma(a, b, -(a * b))}; }

// These keep a NaN in x.
OPGEN_INLINE Real at_least(Real x, double low) { return Real(larger(Real(low).v, x.v)); }
OPGEN_INLINE Real at_most(Real x, double high) { return Real(smaller(Real(high).v, x.v)); }

OPGEN_INLINE Real by_sign(Real x, Real negative, Real positive) {
  return Real(select(Mask(x.v), negative.v, positive.v));
}

OPGEN_INLINE Real negative_abs(Real x) { return from_bits(bits(x) | SIGN_BIT); }

}  // namespace detail

}  // namespace opgen

#endif
