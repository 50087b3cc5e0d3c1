// The functions of tails.cuh, after what they need of the CPU.
#ifndef OPGEN_TAILS_H
#define OPGEN_TAILS_H

#include "math.h"

namespace opgen::detail {

template <typename> constexpr bool IS_FLOAT32 = SINGLE;

OPGEN_INLINE Real inverse(Real x) { return Real(1) / x; }
OPGEN_INLINE Real quotient(Real a, Real b) { return a / b; }
template <Precision P> OPGEN_INLINE Real exponential(Real x) { return exp<P>(x); }

// Each raised function is 2^32 times too large where it is `far`. Only its last step waits for that.
OPGEN_INLINE Exponent raised(Exponent exponent, Bool far) {
  const Words step = Words(far.v) & (Word(32) << MANTISSA_BITS);
  return {where(far, exponent.n + Real(32), exponent.n), exponent.power + step};
}

// exp(r) * 2^n.
OPGEN_INLINE Real raised_exp(Real r, Exponent exponent, Bool far) {
  return raise(lowered_exp(r), raised(exponent, far));
}

// exp(x), for x <= 0.
OPGEN_INLINE Real raised_exp(Real x, Bool far) {
  x = at_least(x, -EXP_LIMIT);
  const Exponent exponent = nearest_exponent(x, LOG2_E, HEADROOM);
  return raised_exp(subtract_ln2s(x, exponent.n), exponent, far);
}

// exp(-|gelu_cubic(x)|). The cubic is reduced before it is rounded, in half the steps of a Twofold.
OPGEN_INLINE Real raised_gelu_decay(Real x, Bool far) {
  // The linear coefficient's first word is short, so that it is exactly subtracted from `factor`.
  const Real linear(SINGLE ? 0x1.98846p0 : 0x1.9884533d436p0), cubic(0.07135481627260025);
  const Real linear_rest(SINGLE ? -7.605964177257403e-7 : 1.7885919910836427e-14);
  const Real cubic_rest(SINGLE ? 0.07135481627260025 - 0.07135481627260025f : -6.175149918e-19);
  const Real a = at_most(abs(x), SINGLE ? 11.55 : 21.9);
  const auto [square, square_low] = exact_product(a, a);
  const Real factor = fma(cubic, square, linear), lost = exact_fma(cubic, square, linear - factor);
  const Real low = fma(cubic, square_low, lost) + fma(cubic_rest, square, linear_rest);
  const Exponent exponent = nearest_exponent(a * factor, -LOG2_E, HEADROOM);
  const Real high = exact_fma(-a, factor, exponent.n * Real(-LN2[0]));
  return raised_exp(high + fma(-a, low, exponent.n * Real(-LN2[1])), exponent, far);
}

// exp(-x^2 / 2) and erfc(|x| / sqrt(2)).
OPGEN_INLINE Real raised_gaussian(Real x, Bool far) {
  const Bell<true> bell(x);
  return raise(bell.times(Real(1)), raised(bell.exponent, far));
}

OPGEN_INLINE Real raised_normal_tail(Real x, Bool far) {
  const Bell<true> bell(x);
  return raise(bell.tail_fraction(), raised(bell.exponent, far));
}

// max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2. The power of two comes last, so it needs no raising.
OPGEN_INLINE Real gelu(Real x) {
  const Bell<true> bell(x);
  const Real positive = at_least(x, -0.0), fraction = bell.tail_fraction();
  if constexpr (HAS_SCALING)
    return positive - Real(times_power_of_two((fraction * bell.a).v, (bell.exponent.n - Real(1)).v));
  const Real half_power = from_bits(bell.exponent.power - (Word(1) << MANTISSA_BITS));
  return positive - fraction * (bell.a * half_power);
}

}  // namespace opgen::detail

#include "../cuda/twofold.cuh"
#include "../cuda/tails.cuh"

#endif
