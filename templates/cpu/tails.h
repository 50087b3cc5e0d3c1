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

// exp(x), for x <= 0.
OPGEN_INLINE Real raised_exp(Real x, Bool far) {
  const auto [r, exponent] = reduce_negative(x);
  return raise(lowered_exp(r), raised(exponent, far));
}

// sigmoid(-|x|)
OPGEN_INLINE Real raised_sigmoid_tail(Real x, Bool far) {
  const auto [r, exponent] = reduce_negative(negative_abs(x));
  return reduced_sigmoid(r, raised(exponent, far));
}

// sigmoid(-|gelu_cubic(x)|). The cubic is reduced before it is rounded, and in units of its leading
// coefficient, which takes a third of the steps of a Twofold.
OPGEN_INLINE Real raised_gelu_tail(Real x, Bool far) {
  const Real a = at_most(abs(x), SINGLE ? 11.55 : 21.9), offset(GELU_OFFSET[0]);
  const Real factor = fma(a, a, offset), low = exact_fma(a, a, offset - factor) + Real(GELU_OFFSET[1]);
  const Exponent exponent = nearest_exponent(a * factor, -LOG2_E * GELU_SCALE[0], HEADROOM);
  const Real high = exact_fma(-a, factor, exponent.n * Real(-GELU_LN2[0]));
  const Real r = high + fma(-a, low, exponent.n * Real(-GELU_LN2[1]));
  return reduced_sigmoid(r, raised(exponent, far), GELU_SCALE[0]);
}

// exp(-x^2 / 2) and erfc(|x| / sqrt(2)), of which the first is a factor.
OPGEN_INLINE Real raised_gaussian(Real x, Bool far) {
  const Bell<true> bell(x);
  return raise(bell.times(Real(1)), raised(bell.exponent, far));
}

OPGEN_INLINE Real raised_normal_tail(Real x, Bool far) {
  const auto [above, below] = Bell<true>(x).tail_ratio();
  return raised_gaussian(x, far) * (above / below);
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
