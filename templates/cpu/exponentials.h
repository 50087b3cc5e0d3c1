// exp, and the functions that are made of one.
#ifndef OPGEN_EXPONENTIALS_H
#define OPGEN_EXPONENTIALS_H

#include "rough.h"

namespace opgen {

namespace detail {

// scale * exp(r), for |r| <= ln(2) / 2.
OPGEN_INLINE Real reduced_exp(Real r, double scale = 1) {
  return fma(polynomial(r, EXP_P, scale), r, Real(scale));
}

// LOWERED * exp(r). It takes expm1's polynomial, which in float32 is one term longer than exp's,
// because its users add errors of their own.
OPGEN_INLINE Real lowered_exp(Real r) {
  return fma(fma(polynomial(r, EXPM1_P, LOWERED), r, Real(LOWERED)), r, Real(LOWERED));
}

// exp(unit * r) is (c + r) / (c - r), with c = r coth(unit * r / 2). That takes half the terms of a
// polynomial, which pays where a division is due anyway. The first part is LOWERED.
OPGEN_INLINE Ratio reduced_exp_ratio(Real r, double unit = 1) {
  const Real z = r * r, c = fma(z, polynomial(z, COTH_P, unit / 2, unit * unit / 4), Real(2 / unit));
  return {(c + r) * Real(LOWERED), c - r};
}

// e / (e + 1), where e is the ratio times 2^n.
OPGEN_INLINE Real reduced_sigmoid(Ratio ratio, Exponent exponent) {
  const Real above = raise(ratio.above, exponent);
  return above / (above + ratio.below);
}

// x <= 0 as n ln(2) + r, with an offset of HEADROOM.
struct Reduced {
  Real r;
  Exponent exponent;
};

OPGEN_INLINE Reduced reduce_negative(Real x) {
  x = at_least(x, -EXP_LIMIT);
  const Exponent exponent = nearest_exponent(x, LOG2_E, HEADROOM);
  return {subtract_ln2s(x, exponent.n), exponent};
}

OPGEN_INLINE Real exp_of_negative(Real x) {
  const auto [r, exponent] = reduce_negative(x);
  return raise(lowered_exp(r), exponent);
}

// sigmoid(-|x|). It is at most 1/2, so its complement is as accurate.
template <Precision P> OPGEN_INLINE Real sigmoid_tail(Real x) {
  if constexpr (P == ROUGH) {
    const Real e = rough::exp(negative_abs(x));
    return e / (e + Real(1));
  }
  const auto [r, exponent] = reduce_negative(negative_abs(x));
  return reduced_sigmoid(reduced_exp_ratio(r), exponent);
}

}  // namespace detail

template <Precision P = FINE> OPGEN_INLINE Real exp(Real x) {
  using namespace detail;
  if constexpr (P == ROUGH) return rough::exp<true>(x);
  Real bounded = at_most(at_least(x, -EXP_LIMIT), EXP_LIMIT);
  Exponent exponent = nearest_exponent(bounded, LOG2_E, EXPONENT_BIAS);
  return apply_exponent(reduced_exp(subtract_ln2s(bounded, exponent.n)), exponent, x);
}

// The bits of exp(x), for x <= 0 or NaN, without the steps that guard against overflow.
template <Precision P = FINE> OPGEN_INLINE Real exp_nonpositive(Real x) {
  using namespace detail;
  if constexpr (P == ROUGH) return rough::exp(x);
  const auto [r, exponent] = reduce_negative(x);
  return raise(reduced_exp(r, LOWERED), exponent);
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

template <Precision P = FINE> OPGEN_INLINE Real sigmoid(Real x) {
  if constexpr (P == ROUGH) return rough::sigmoid(x);
  Real tail = detail::sigmoid_tail<P>(x);
  return detail::by_sign(x, tail, Real(1) - tail);
}

// sigmoid(x) * sigmoid(-x).
template <Precision P = FINE> OPGEN_INLINE Real sigmoid_slope(Real x) {
  Real tail = detail::sigmoid_tail<P>(x);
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

}  // namespace opgen

#endif
