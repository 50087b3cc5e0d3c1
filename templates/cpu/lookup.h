// Reads and writes at positions that may lie outside an array. No address is used unless its
// positions have been checked, and they are all computed modulo 2^64, so no index can get past that.
#ifndef OPGEN_LOOKUP_H
#define OPGEN_LOOKUP_H

#include "tile.h"

namespace opgen {

OPGEN_INLINE i64 lane(const Int& a, int l) {
#if OPGEN_REAL_BITS == 32
  return i64(u64(a.high[l]) << 32 | a.low[l]);
#else
  return i64(a.v[l]);
#endif
}

// An element, which may not be there.
template <typename T> struct Maybe {
  T* p;
  bool inside;
};

namespace detail {

// The lanes [low, high) of the vector at `p`, and zeros.
template <typename T>
inline __attribute__((noinline, pure, visibility("hidden"))) Stored<T> read_some(const T* p, int low, int high) {
  Stored<T> v = {};
  for (int l = low; l < high; ++l) v[l] = read<Lane<T>>(ahead(p, l));
  return v;
}

template <typename T> OPGEN_INLINE Lane<T> read_or_zero(Maybe<const T> element, bool wanted) {
  static constexpr Lane<T> ZERO = 0;
  return read<Lane<T>>((element.inside & wanted) ? static_cast<const void*>(element.p) : &ZERO);
}

template <typename Each, int... L> OPGEN_INLINE auto read_each(int count, Each each, Indices<L...>) {
  return Vector<decltype(read_or_zero(each(0), true))>{read_or_zero(each(L), L < count)...};
}

template <typename V, typename T> OPGEN_INLINE V decode_as(Maybe<const T>, const Stored<T>& v) {
  return decode<V, T>(v);
}

}  // namespace detail

// A run that goes along an axis of `size` elements, from the position `start`.
struct Window {
  u64 moved;
  i64 low, high;  // Its elements that lie on the axis.

  OPGEN_INLINE Window(u64 moved, i64 start, i64 size) : moved(moved) {
    constexpr i64 FAR = i64(1) << 62;  // No axis is so long, and no sum below overflows.
    start = start < -FAR ? size : lesser(start, size);
    low = -start, high = size - start;
  }

  OPGEN_INLINE void narrow(Interior& interior) const {
    if (low > interior.low) interior.low = low;
    interior.high = lesser(interior.high, high);
  }

  template <typename V, typename T> OPGEN_INLINE V read(const T* p, i64 j, Full) const {
    return load<V>(ahead(p, moved + j));
  }

  template <typename V, typename T> OPGEN_INLINE V read(const T* p, i64 j, int count) const {
    if (j >= low && j + LANES <= high && count == LANES) return read<V>(p, j, Full());
    return detail::decode<V, T>(detail::read_some(ahead(p, moved + j), lanes_to(low - j, count), lanes_to(high - j, count)));
  }

  OPGEN_INLINE Bool lanes(i64, Full) const { return Bool(true); }
  OPGEN_INLINE Bool lanes(i64 j, int count) const {
    return first_lanes(lanes_to(high - j, count)) & !first_lanes(lanes_to(low - j, count));
  }

  static OPGEN_INLINE int lanes_to(i64 lane, int count) { return lane < 0 ? 0 : int(lesser(lane, count)); }
};

// How far indices move an address, and whether it is still inside the array on every axis.
struct Reach {
  u64 moved = 0;
  bool inside = true;

  OPGEN_INLINE Reach at(i64 position, i64 by, i64 size, i64 stride) const {
    return {moved + u64(by) * u64(stride), bool(inside & (u64(position) + u64(by) < u64(size)))};
  }

  OPGEN_INLINE Window sliding(i64 position, i64 by, i64 size, i64 stride) const {
    return {moved + u64(by) * u64(stride), inside ? i64(u64(position) + u64(by)) : size, size};
  }

  template <typename T> OPGEN_INLINE Maybe<T> of(T* p) const {
    return {const_cast<T*>(ahead(p, moved)), inside};
  }
};

// ---- Where all the lanes are inside, or none: one element, neighbours, and a stride apart.

template <typename V, typename T> OPGEN_INLINE V fetch(Maybe<const T> first) {
  return detail::decode_one<V, T>(detail::read_or_zero(first, true));
}

template <typename V, typename T, typename Count> OPGEN_INLINE V fetch(Maybe<const T> first, Count count) {
  return __builtin_expect(first.inside, 1) ? read<V>(first.p, count) : V{};
}

template <typename V, typename T> OPGEN_INLINE V fetch(Maybe<const T> first, i64 stride, int count) {
  return first.inside ? gather<V>(first.p, stride, count) : V{};
}

template <bool ADDS, typename T, typename V, typename Count>
OPGEN_INLINE void send(Maybe<T> first, V value, Count count, bool streaming) {
  if (!first.inside) return;
  if constexpr (ADDS) value = read<V>(first.p, count) + value;
  // The array is often the caller's, and NumPy aligns to no more than 16 bytes.
  if (!ADDS && streaming && count == LANES) detail::write_around_cache<16>(first.p, detail::encode<T>(value));
  else write(first.p, value, count, false);
}

// ---- Where `each` gives every lane an element of its own.

template <typename V, typename Each> OPGEN_INLINE V fetch_each(int count, Each each) {
  using namespace detail;
  return decode_as<V>(each(0), read_each(count, each, Count<LANES>()));
}

template <typename Each> OPGEN_INLINE Bool inside_each(int, Each each) {
  detail::Mask mask = {};
#pragma GCC unroll 16
  for (int l = 0; l < LANES; ++l) mask[l] = -detail::SignedWord(each(l));
  return Bool(mask);
}

// In order, since lanes may meet. Reals are only added in the type that the kernel computes in.
template <bool ADDS, typename T, typename V>
OPGEN_INLINE void send_lane(Maybe<T> slot, const V& value, int l) {
  using namespace detail;
  Lane<T> bits = encode<T>(value)[l];
  if (!slot.inside) return;
  if constexpr (ADDS && IS_FLOAT<T>) bits += detail::read<Lane<T>>(slot.p);
  else if constexpr (ADDS) bits = Lane<T>(u64(bits) + u64(detail::read<Lane<T>>(slot.p)));
  detail::write(slot.p, bits);
}

template <bool ADDS, typename V, typename Each> OPGEN_INLINE void send_each(V value, int count, Each each) {
#pragma GCC unroll 16
  for (int l = 0; l < LANES; ++l) {
    if (l < count) send_lane<ADDS>(each(l), value, l);
  }
}

// ---- Where that is one index, for one axis. Lane l is `step` elements on from lane l - 1.

namespace detail {

// Whether the first `count` indices are inside, which leaves nothing but their lower words to use.
OPGEN_INLINE bool all_inside(Int by, i64 size, int count) {
  const Word limit = Word(lesser(size, 0xffffffff));
#if OPGEN_REAL_BITS == 32
  return !any_lane(((by.high != 0) | (by.low >= limit)) & first_lanes(count).v);
#else
  return !any_lane(Mask(by.v >= limit) & first_lanes(count).v);
#endif
}

template <typename T, int... L>
OPGEN_INLINE Stored<T> read_inside(const T* p, i64 step, Int by, i64 stride, Indices<L...>) {
  return Stored<T>{read<Lane<T>>(p + L * step + u32(lane(by, L)) * stride)...};
}

template <typename T>
inline __attribute__((noinline, pure, visibility("hidden"))) Stored<T> read_checked(const T* p, i64 step, Int by, i64 size, i64 stride, int count) {
  Stored<T> v = {};
  for (int l = 0; l < count; ++l) v[l] = read_or_zero(Reach().at(0, lane(by, l), size, stride).of(p + l * step), true);
  return v;
}

}  // namespace detail

template <typename V, typename T>
OPGEN_INLINE V fetch_at(const T* p, i64 step, Int by, i64 size, i64 stride, int count) {
  using namespace detail;
  const bool inside = __builtin_expect(count == LANES && all_inside(by, size, count), 1);
  return decode<V, T>(inside ? read_inside(p, step, by, stride, Count<LANES>()) : read_checked(p, step, by, size, stride, count));
}

template <bool ADDS, typename T, typename V>
OPGEN_INLINE void send_at(V value, T* p, i64 step, Int by, i64 size, i64 stride, int count) {
  if (__builtin_expect(detail::all_inside(by, size, count), 1)) {
    send_each<ADDS>(value, count, [&](int l) OPGEN_INLINED { return Maybe<T>{p + l * step + u32(lane(by, l)) * stride, true}; });
  } else {
    for (int l = 0; l < count; ++l) send_lane<ADDS>(Reach().at(0, lane(by, l), size, stride).of(p + l * step), value, l);
  }
}

}  // namespace opgen

#endif
