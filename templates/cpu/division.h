// Python's // and %, of Real and of Int. Both are exact.
#ifndef OPGEN_DIVISION_H
#define OPGEN_DIVISION_H

#include "approximation.h"

namespace opgen {

namespace detail {

OPGEN_OUTLINE Floats fmod_lanes(Floats a, Floats b) {
  for (int i = 0; i < LANES; ++i) a[i] = OPGEN_LIBM(fmod)(a[i], b[i]);
  return a;
}

// While the quotient's whole part fits a mantissa, rounding can only make it one too large. Either
// way what is left fits too, so a fused product and sum gives it exactly.
OPGEN_INLINE Real fmod(Real a, Real b) {
  Real dividend = abs(a), divisor = abs(b), quotient = dividend / divisor;
  if (__builtin_expect(!HAS_FMA || any(quotient >= Real(MANTISSA_SCALE)), 0))
    return Real(fmod_lanes(a.v, b.v));
  Real rest = fma(-trunc(quotient), divisor, dividend);
  rest = where(rest < Real(0), rest + divisor, rest);
  return copysign(where(dividend < divisor, dividend, rest), a);  // The divisor may be infinite.
}

// A quotient of 32-bit integers is too far from the next whole number for a double to reach it.
OPGEN_INLINE Int floor_divide_short(Int dividends, Int divisors) {
  const Vector<i32> a = from_int<i32>(dividends), b = from_int<i32>(divisors);
  const Vector<double> quotient =
      __builtin_convertvector(a, Vector<double>) / __builtin_convertvector(b, Vector<double>);
  const Vector<i32> whole = __builtin_convertvector(quotient, Vector<i32>);
  return to_int<i32>(whole + ((whole * b != a) & ((a ^ b) < 0)));
}

OPGEN_OUTLINE Int floor_divide_lanes(Int dividends, Int divisors) {
  const Bool by_zero = divisors == Int(0);
  dividends = where(by_zero, Int(0), dividends);
  divisors = where(by_zero, Int(1), divisors);
  const Int top(0x7fffffff), bottom(-0x7fffffff);
  if (!any((dividends > top) | (dividends < bottom) | (divisors > top) | (divisors < bottom)))
    return floor_divide_short(dividends, divisors);
  Vector<i64> a = from_int<i64>(dividends), b = from_int<i64>(divisors);
  for (int i = 0; i < LANES; ++i) {
    if (b[i] == -1) a[i] = i64(0 - u64(a[i]));  // The smallest i64 would trap.
    else a[i] = a[i] / b[i] - (a[i] % b[i] != 0 && (a[i] < 0) != (b[i] < 0));
  }
  return to_int<i64>(a);
}

}  // namespace detail

OPGEN_INLINE Real remainder(Real a, Real b) {
  Real rest = detail::fmod(a, b), zero(0);
  return where(rest == zero, copysign(zero, b), where((rest < zero) != (b < zero), rest + b, rest));
}

OPGEN_INLINE Real floor_divide(Real a, Real b) {
  // Removing the exact remainder first keeps a // b consistent with a % b: 1 // 0.1 is 9.
  Real rest = detail::fmod(a, b), zero(0), one(1);
  Real quotient = (a - rest) / b;
  quotient = where((rest != zero) & ((rest < zero) != (b < zero)), quotient - one, quotient);
  Real whole = floor(quotient);
  whole = where(quotient - whole > Real(0.5), whole + one, whole);
  return where(b == zero, a / b, where(quotient == zero, copysign(zero, a / b), whole));
}

OPGEN_INLINE Int floor_divide(Int a, Int b) { return detail::floor_divide_lanes(a, b); }

OPGEN_INLINE Int remainder(Int a, Int b) {
  return where(b == Int(0), Int(0), a - floor_divide(a, b) * b);
}

}  // namespace opgen

#endif
