// Moves raw vectors to and from memory: whole, partial, strided, or around the cache.
// No function touches a byte before its first element or after its last.
#ifndef OPGEN_MEMORY_H
#define OPGEN_MEMORY_H

#include "vector.h"

namespace opgen::detail {

// Arrays are read as whatever type suits, so every access has to be one that may alias.
template <typename T> struct Unaligned {
  T value;
} __attribute__((packed, may_alias));

template <typename T> OPGEN_INLINE T read(const void* p, i64 byte = 0) {
  return reinterpret_cast<const Unaligned<T>*>(static_cast<const char*>(p) + byte)->value;
}

template <typename T> OPGEN_INLINE void write(void* p, const T& value, i64 byte = 0) {
  if constexpr (sizeof value > OPGEN_VECTOR_BYTES) {
    // Left whole, a value of two registers would travel through the stack.
    write(p, read<Words>(&value), byte);
    write(p, read<Words>(&value, sizeof(Words)), byte + sizeof(Words));
  } else {
    reinterpret_cast<Unaligned<T>*>(static_cast<char*>(p) + byte)->value = value;
  }
}

// Copies from 1 to 2 * SIZE bytes, a multiple of UNIT, as two pieces that may overlap.
template <int SIZE, int UNIT> OPGEN_INLINE void copy_bytes(void* to, const void* from, int bytes) {
  if (SIZE == UNIT || bytes >= SIZE) {
    using Piece = Vector<u8, SIZE>;
    write(to, read<Piece>(from));
    write(to, read<Piece>(from, bytes - SIZE), bytes - SIZE);
  } else if constexpr (SIZE > UNIT) {
    copy_bytes<SIZE / 2, UNIT>(to, from, bytes);
  }
}

// The same for at most 8 bytes, into a register: a vector load of small stores would stall.
template <int SIZE, int UNIT> OPGEN_INLINE u64 read_bytes(const void* p, int bytes) {
  if constexpr (SIZE > UNIT) {
    if (bytes < SIZE) return read_bytes<SIZE / 2, UNIT>(p, bytes);
  }
  u64 last = read<Unsigned<SIZE>>(p, bytes - SIZE);
  return read<Unsigned<SIZE>>(p) | last << 8 * (bytes - SIZE);
}

#ifdef OPGEN_AVX512
using Line = Vector<char, 64>;
#ifdef __clang__
using LinePointer = Line*;
#else
using LinePointer = char*;
#endif
OPGEN_INLINE u64 first_bytes(int bytes) { return ~u64(0) >> (64 - bytes); }
#endif

// The first `count` lanes, then zeros.
template <typename T> OPGEN_INLINE Vector<T> read_first(const void* p, int count) {
  constexpr int UNIT = sizeof(T), SIZE = UNIT * LANES;
  int bytes = count * UNIT;
#if defined(OPGEN_AVX512)
  if constexpr (SIZE <= 64) {
    Line line = __builtin_ia32_loaddquqi512_mask(LinePointer(p), Line{}, first_bytes(bytes));
    return read<Vector<T>>(&line);
  }
#elif defined(OPGEN_AVX2)
  if constexpr (SIZE == 32) {
    using Ints = Vector<i32, 8>;
    Ints mask = Ints(lane_numbers() < SignedWord(count));
    return Vector<T>(__builtin_ia32_maskloadd256(static_cast<const Ints*>(p), mask));
  }
#endif
  if constexpr (SIZE <= 8) {
    return bit_cast<Vector<T>>(Unsigned<SIZE>(read_bytes<SIZE / 2, UNIT>(p, bytes)));
  } else if constexpr (SIZE == 16) {
    using Halves = Vector<u64, 2>;
    if (bytes <= 8) return Vector<T>(Halves{read_bytes<UNIT == 8 ? 8 : 4, UNIT>(p, bytes), 0});
    return Vector<T>(Halves{read<u64>(p), read<u64>(p, bytes - 8) >> 8 * (16 - bytes)});
  } else {
    Vector<T> v = {};
    copy_bytes<SIZE / 2, UNIT>(&v, p, bytes);
    return v;
  }
}

// AVX2's masked store is left out: AMD's cores take longer over it than over two plain stores.
template <typename T> OPGEN_INLINE void write_first(void* p, const Vector<T>& v, int count) {
  constexpr int UNIT = sizeof(T), SIZE = UNIT * LANES;
#ifdef OPGEN_AVX512
  if constexpr (SIZE <= 64) {
    Line line = {};
    write(&line, v);
    return __builtin_ia32_storedquqi512_mask(LinePointer(p), line, first_bytes(count * UNIT));
  }
#endif
  copy_bytes<SIZE / 2, UNIT>(p, &v, count * UNIT);
}

constexpr int alternate_lanes(int i) { return 2 * i + (2 * i >= LANES); }
constexpr int alternate_in_halves(int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2 * (LANES + 1); }
constexpr int middle_swapped(int i) { return i % 2 * 2 + i / 2; }

// Every other element, from two vectors that share one.
template <typename T> OPGEN_INLINE Vector<T> alternate(Vector<T> a, Vector<T> b) {
  if constexpr (sizeof(T) == 4 && LANES == 8) {  // AVX2 crosses a vector's halves slowly.
    const auto pairs = Vector<double, 4>(shuffle<alternate_in_halves>(Vector<float>(a), Vector<float>(b)));
    return Vector<T>(shuffle<middle_swapped>(pairs, pairs));
  } else {
    return shuffle<alternate_lanes>(a, b);
  }
}

constexpr int reversed_lanes(int i) { return LANES - 1 - i; }

template <typename T, int... I>
OPGEN_INLINE Vector<T> read_strided(const void* p, i64 stride, int count, Indices<I...>) {
  constexpr i64 UNIT = sizeof(T);
  if (count == LANES) {
    if constexpr (UNIT <= sizeof(Scalar)) {
      if (stride == 2) return alternate<T>(read<Vector<T>>(p), read<Vector<T>>(p, (LANES - 1) * UNIT));
      if (stride == -1) return shuffle<reversed_lanes>(read<Vector<T>>(p, (1 - LANES) * UNIT), Vector<T>{});
    }
    return Vector<T>{read<T>(p, I * stride * UNIT)...};
  }
  T lanes[LANES] = {};
  for (int i = 0; i < count; ++i) lanes[i] = read<T>(p, i * stride * UNIT);
  return read<Vector<T>>(lanes);
}

template <typename T, int... I>
OPGEN_INLINE void write_strided(void* p, i64 stride, const Vector<T>& v, int count,
                                Indices<I...>) {
  constexpr i64 UNIT = sizeof(T);
  if (count == LANES) return (write<T>(p, v[I], I * stride * UNIT), ...);
  for (int i = 0; i < count; ++i) write<T>(p, v[i], i * stride * UNIT);
}

// In pieces of at most MOST bytes, to which `p` must be aligned for that.
template <int MOST = OPGEN_VECTOR_BYTES, typename V>
OPGEN_INLINE void write_around_cache(void* p, const V& v) {
  constexpr int SIZE = sizeof v < MOST ? sizeof v : MOST;
  if constexpr (SIZE >= 16) {
    if (__builtin_expect(reinterpret_cast<__UINTPTR_TYPE__>(p) % SIZE == 0, 1)) {
      using Piece = Vector<i64, SIZE / 8>;
#pragma GCC unroll 8
      for (int i = 0; i < int(sizeof v) / SIZE; ++i) {
        Piece* to = static_cast<Piece*>(p) + i;
        Piece piece = read<Piece>(&v, i * SIZE);
#if defined(__clang__)
        __builtin_nontemporal_store(piece, to);
#elif defined(OPGEN_X86) || defined(OPGEN_AVX512)
        if constexpr (SIZE == 16) __builtin_ia32_movntdq(to, piece);
        else if constexpr (SIZE == 32) __builtin_ia32_movntdq256(to, piece);
        else __builtin_ia32_movntdq512(to, piece);
#else
        write(to, piece);
#endif
      }
      return;
    }
  }
  write(p, v);
}

}  // namespace opgen::detail

#endif
