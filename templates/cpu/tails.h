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
  return reduced_sigmoid(reduced_exp_ratio(r), raised(exponent, far));
}

// exp(-|gelu_cubic(x)|) is ratio * 2^n, where a is |x|. The cubic is reduced before it is rounded, and
// in units of its leading coefficient, which takes a third of the steps of a Twofold.
struct GeluDecay {
  Real a;
  Ratio ratio;
  Exponent exponent;
};

OPGEN_INLINE GeluDecay gelu_decay(Real x) {
  const Real a = at_most(abs(x), SINGLE ? 11.55 : 21.9), offset(GELU_OFFSET[0]);
  const Real factor = fma(a, a, offset), low = exact_fma(a, a, offset - factor) + Real(GELU_OFFSET[1]);
  const Exponent exponent = nearest_exponent(a * factor, -LOG2_E * GELU_SCALE[0], HEADROOM);
  const Real high = exact_fma(-a, factor, exponent.n * Real(-GELU_LN2[0]));
  const Real r = high + fma(-a, low, exponent.n * Real(-GELU_LN2[1]));
  return {a, reduced_exp_ratio(r, GELU_SCALE[0]), exponent};
}

// sigmoid(-|gelu_cubic(x)|)
OPGEN_INLINE Real raised_gelu_tail(Real x, Bool far) {
  const GeluDecay decay = gelu_decay(x);
  return reduced_sigmoid(decay.ratio, raised(decay.exponent, far));
}

// exp(-x^2 / 2) and erfc(|x| / sqrt(2)), of which the first is a factor.
OPGEN_INLINE Real raised_gaussian(Real x, Bool far) {
  const Bell<true> bell(x);
  return raise(bell.times(Real(1)), raised(bell.exponent, far));
}

OPGEN_INLINE Real raised_normal_tail(Real x, Bool far) {
  const auto [above, below] = Bell<true>(x).tail_ratio();
  return raised_gaussian(x, far) * above / below;
}

OPGEN_INLINE Exponent halved(Exponent exponent) {
  return {exponent.n - Real(1), exponent.power - (Word(1) << MANTISSA_BITS)};
}

// a * fraction / LOWERED * 2^n, in an order that leaves no subnormal on the way.
OPGEN_INLINE Real times_fraction(Real a, Real fraction, Exponent exponent) {
  return HAS_SCALING ? raise(fraction * a, exponent) : fraction * raise(a, exponent);
}

// max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2. The power of two comes last, so it needs no raising.
OPGEN_INLINE Real gelu(Real x) {
  const Bell<true> bell(x);
  return at_least(x, -0.0) - times_fraction(bell.a, bell.tail_fraction(), halved(bell.exponent));
}

// max(x, 0) - |x| * sigmoid(-|gelu_cubic(x)|), likewise.
OPGEN_INLINE Real tanh_gelu(Real x) {
  const auto [a, ratio, exponent] = gelu_decay(x);
  const Real fraction = ratio.above / (raise(ratio.above, exponent) + ratio.below);
  return at_least(x, -0.0) - times_fraction(a, fraction, exponent);
}

// Left of 0, exp(-x^2 / 2) is a factor of both terms. So their cancelling spares its error.
template <Precision P> OPGEN_INLINE Real gelu_slope(Real x) {
  const Bell<true> bell(x);
  const auto [above, below] = bell.tail_ratio();
  const Real a = bell.a, terms = fma(a, Real(-1 / ROOT_HALF_PI), above / below);
  const Real left = P == ROUGH ? terms * rough::exp2(fma(a * a, Real(-0.5 * LOG2_E), Real(-1)))
                               : raise(bell.times(terms), halved(bell.exponent));
  return by_sign(x, left, Real(1) - left);
}

}  // namespace opgen::detail

#include "../cuda/twofold.cuh"
#include "../cuda/tails.cuh"

#endif
