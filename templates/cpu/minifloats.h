// The floats of a byte or less. A code is a number's bits without the sign.
#ifndef OPGEN_MINIFLOATS_H
#define OPGEN_MINIFLOATS_H

#include "simd.h"

namespace opgen {

// HIGHEST is the code of the largest number, at which the format saturates.
template <int EXPONENT_BITS, int DIGITS, int HIGHEST_CODE, int CODE_OF_NAN> struct Minifloat {
  u8 bits;
  static constexpr int SIGN = EXPONENT_BITS + DIGITS, SPARE = detail::MANTISSA_BITS - DIGITS;
  static constexpr detail::Word HIGHEST = HIGHEST_CODE, NAN_CODE = CODE_OF_NAN;
  // The rest are bits of a Scalar.
  static constexpr detail::Word BINADE = detail::Word(1) << detail::MANTISSA_BITS;
  static constexpr detail::Word LEAST_NORMAL =
      (detail::EXPONENT_BIAS + 2 - (1 << (EXPONENT_BITS - 1))) * BINADE;
  static constexpr detail::Word LARGEST = (HIGHEST << SPARE) + LEAST_NORMAL - BINADE;
};

using Float8E4M3 = Minifloat<4, 3, 0x7e, 0x7f>;
using Float8E5M2 = Minifloat<5, 2, 0x7b, 0x7e>;
using Float4E2M1 = Minifloat<2, 1, 0x7, 0>;

namespace detail {

constexpr Word EXPONENT_FIELD = SIGN_BIT - (Word(1) << MANTISSA_BITS);

// The power of two whose last place is the format's at this size, so that adding it rounds.
template <typename T> OPGEN_INLINE Words rounder(Floats size) {
  const Words binade = Words(larger(size, Floats(Words{} + T::LEAST_NORMAL))) & EXPONENT_FIELD;
  return binade + T::SPARE * T::BINADE;
}

template <typename T> OPGEN_INLINE Real round_to_minifloat(Real x) {
  const Floats size = smaller(Floats(Words{} + T::LARGEST), abs(x).v);  // NaN stays
  const Floats big = Floats(rounder<T>(size));
  return copysign(Real((size + big) - big), x);
}

// The bits, extended with the sign.
template <typename T> OPGEN_INLINE Mask encode_minifloat(Real x) {
  const Floats size = smaller(abs(x).v, Floats(Words{} + T::LARGEST));  // NaN becomes the largest
  const Words big = rounder<T>(size), steps = Words(size + Floats(big)) - big;
  const Words code = steps + ((big - (T::SPARE * T::BINADE + T::LEAST_NORMAL)) >> T::SPARE);
  const Words all = code | (Words(Mask(bits(x)) < 0) << T::SIGN), nan = Words((x != x).v);
  return Mask(T::NAN_CODE ? all + (nan & (T::NAN_CODE - T::HIGHEST)) : all & ~nan);
}

// Of the low bits of each word.
template <typename T> OPGEN_INLINE Real decode_minifloat(Words word) {
  const Words code = word & ((1 << T::SIGN) - 1);
  const Floats normal = Floats((code << T::SPARE) + (T::LEAST_NORMAL - T::BINADE));
  // A subnormal lacks the leading 1, and has the exponent of the least normal number.
  Words size = Words(smaller(normal, (normal + normal) - Floats(Words{} + T::LEAST_NORMAL)));
  // Past the largest number, a code with no mantissa is an infinity, and any other is NaN.
  if (T::NAN_CODE) size |= Words(Mask(code) > SignedWord(T::HIGHEST)) & EXPONENT_FIELD;
  return from_bits(size | (word << (OPGEN_REAL_BITS - 1 - T::SIGN) & SIGN_BIT));
}

// The code c is 2^(c - 127), and 255 is NaN. A tie rounds up, and a negative number has no code.
OPGEN_INLINE Words encode_power_of_two(Real x) {
  const Words nearest = (bits(minimum(x, Real(0x1p127))) >> (MANTISSA_BITS - 1)) + 1;
  const Words code = ((nearest >> 1) - (EXPONENT_BIAS - 127)) & Words((x >= Real(0x1.8p-127)).v);
  return (code | ~Words((x >= Real(0)).v)) & 0xff;
}

OPGEN_INLINE Real decode_power_of_two(Words word) {
  const Words code = word & 0xff;
  const Real power = from_bits((code + (EXPONENT_BIAS - 127)) << MANTISSA_BITS);
  return where(Bool(Mask(code == 0xff)), Real(NOT_A_NUMBER), maximum(power, Real(0x1p-127)));
}

}  // namespace detail
}  // namespace opgen

#endif
