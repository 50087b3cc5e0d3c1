// One launch for many calls of a kernel. runtime/native/together.c writes the table.
#ifndef OPGEN_LISTED_CUH
#define OPGEN_LISTED_CUH

#include "pack.cuh"

namespace opgen {

// It takes the place of `blockIdx`: `x` is the index that the block has in a launch of its own.
struct BlockOfCall { unsigned x, call; };

template <typename Params> struct Listed {
  const long long* starts;  // The first block of each call.
  const Params* params;
  long long count;

  OPGEN_INLINE BlockOfCall find(unsigned block) const {
    unsigned call = 0;
    for (unsigned left = unsigned(count); left > 1; left -= left / 2) {
      if (unsigned(starts[call + left / 2]) <= block) call += left / 2;
    }
    return {block - unsigned(starts[call]), call};
  }
};

}  // namespace opgen

#endif
