// All that an op's mathematics may call. Real, Int and Bool are SIMD vectors of LANES lanes; the
// kernel that includes an op defines OPGEN_REAL_BITS, as 32 or 64, first.
#ifndef OPGEN_H
#define OPGEN_H

#include "math.h"
#include "storage.h"
#include "table.h"
#include "tails.h"

#include "../cuda/hooks.cuh"

namespace opgen {

OPGEN_INLINE Real square(Real x) { return x * x; }
OPGEN_INLINE Real cube(Real x) { return x * x * x; }

}  // namespace opgen

#endif
