// A strip of random draws at a time, which a kernel then reads like an array.
#ifndef OPGEN_DRAWS_H
#define OPGEN_DRAWS_H

#include "philox.h"
#include "tile.h"

namespace opgen {

class Draws {
 public:
  OPGEN_INLINE Draws(u64 seed, u32 number) : seed_(seed), number_(number) {}

  // One draw for a whole run. The next runs take its neighbours, which cost no more made with it.
  OPGEN_INLINE Real one(i64 element) {
    return splat<Real>(consecutive(element & -NEIGHBOURS, NEIGHBOURS) + element % NEIGHBOURS);
  }

  // Rows that share their draws, as under channel dropout, make them once.
  OPGEN_INLINE const Scalar* consecutive(i64 first, i64 count) {
    if (!holds(first, count)) fill_uniform(planes_, seed_, number_, first, 1, int(count));
    return planes_;
  }

  // In a transposed array, the four words of a Philox call belong to four successive rows.
  OPGEN_INLINE const Scalar* spaced(i64 first, i64 stride, i64 count) {
    if (stride % 4 != 0) {
      if (!holds(first, count)) fill_uniform(planes_, seed_, number_, first, stride, int(count));
      return planes_;
    }
    const i64 word = first & 3;
    if (!holds(first - word, count))
      fill_uniform_planes(planes_, PLANE, seed_, number_, first - word, stride, int(count));
    return planes_ + word * PLANE;
  }

 private:
  static constexpr i64 PLANE = STRIP + UNIFORM_SLACK, NEIGHBOURS = 64;

  OPGEN_INLINE bool holds(i64 first, i64 count) {
    if (first == first_ && count == count_) return true;
    first_ = first, count_ = count;
    return false;
  }

  alignas(64) Scalar planes_[4 * PLANE];
  u64 seed_;
  u32 number_;
  i64 first_ = -1, count_ = 0;
};

}  // namespace opgen

#endif
