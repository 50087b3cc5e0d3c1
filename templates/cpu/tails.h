// The functions of tails.cuh, after what they need of the CPU.
#ifndef OPGEN_TAILS_H
#define OPGEN_TAILS_H

#include "math.h"

namespace opgen::detail {

template <typename> constexpr bool IS_FLOAT32 = SINGLE;

OPGEN_INLINE Real inverse(Real x) { return Real(1) / x; }
OPGEN_INLINE Real quotient(Real a, Real b) { return a / b; }
template <Precision P> OPGEN_INLINE Real exponential(Real x) { return exp<P>(x); }

}  // namespace opgen::detail

#include "../cuda/twofold.cuh"
#include "../cuda/tails.cuh"

#endif
