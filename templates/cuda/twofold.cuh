// Two kinds of number that hold more than a float, for the functions of tails.cuh.
//
// exp(-80) has 80 times the relative error of its argument, so a computed argument is Twofold. And
// sigmoid(-90) is subnormal though -90 * sigmoid(-90) is not, so the result is Scaled until it has
// been multiplied. Real(v) makes a float of either.
//
// The CPU's kernels use this file too. It follows the target's own header, for what it lacks of
// `detail`.
#ifndef OPGEN_TWOFOLD_CUH
#define OPGEN_TWOFOLD_CUH

namespace opgen {

// ---- Twofold values

// The low word of a float that is exact. Arithmetic with it costs nothing.
struct Nothing {
  OPGEN_INLINE Nothing operator-() const { return {}; }
};

// high + low. `high` is what plain arithmetic gives, and where that overflows `low` may be NaN.
template <typename Real, typename Low = Real> struct Twofold {
  Real high;
  Low low;
  Twofold() = default;
  OPGEN_INLINE Twofold(Real high, Low low) : high(high), low(low) {}
  OPGEN_INLINE explicit operator Real() const { return high; }
};

template <typename Real> OPGEN_INLINE auto twofold(Real x) { return Twofold(x, Nothing()); }

template <typename Real, typename Low> OPGEN_INLINE auto twofold(Twofold<Real, Low> x) { return x; }

// A float64 number, from its rounding to Real and from what float32 loses of it.
template <typename Real> OPGEN_INLINE auto twofold(Real x, Real rest) {
  if constexpr (detail::IS_FLOAT32<Real>) return Twofold(x, rest);
  else return twofold(x);
}

template <typename Real> OPGEN_INLINE auto literal(double x) {
  return twofold(Real(x), Real(x - double(float(x))));
}

namespace detail {

template <typename Real> OPGEN_INLINE Real plus(Real a, Real low) { return a + low; }
template <typename Real> OPGEN_INLINE Real plus(Real a, Nothing) { return a; }
template <typename Real> OPGEN_INLINE Real plus(Real a, Real low, Real b) { return fma(low, b, a); }
template <typename Real> OPGEN_INLINE Real plus(Real a, Nothing, Real) { return a; }

}  // namespace detail

#define OPGEN_OF_TWO(name)                           \
  template <typename Real, typename A, typename B>   \
  OPGEN_INLINE Twofold<Real> name(Twofold<Real, A> a, Twofold<Real, B> b)

template <typename Real, typename Low> OPGEN_INLINE auto operator-(Twofold<Real, Low> a) {
  return Twofold(-a.high, -a.low);
}

OPGEN_OF_TWO(operator+) {
  const Real sum = a.high + b.high, of_b = sum - a.high;
  const Real error = (a.high - (sum - of_b)) + (b.high - of_b);
  return {sum, detail::plus(detail::plus(error, a.low), b.low)};
}

OPGEN_OF_TWO(operator-) { return a + -b; }

OPGEN_OF_TWO(operator*) {
  const Real product = a.high * b.high, error = detail::exact_fma(a.high, b.high, -product);
  return {product, detail::plus(detail::plus(error, a.low, b.high), b.low, a.high)};
}

template <typename Real, typename Low> OPGEN_INLINE auto square(Twofold<Real, Low> a) { return a * a; }
template <typename Real, typename Low> OPGEN_INLINE auto cube(Twofold<Real, Low> a) { return a * a * a; }

template <typename Real, typename A, typename B>
OPGEN_INLINE Twofold<Real> with_remainder(Real ratio, Twofold<Real, A> a, Twofold<Real, B> b) {
  const Real remainder = detail::exact_fma(-ratio, b.high, a.high);
  return {ratio, detail::plus(detail::plus(remainder, a.low), b.low, -ratio) * detail::inverse(b.high)};
}

OPGEN_OF_TWO(operator/) { return with_remainder(a.high / b.high, a, b); }
OPGEN_OF_TWO(divide) { return with_remainder(divide(a.high, b.high), a, b); }

OPGEN_OF_TWO(twofold_maximum) {
  const Real none(-0.0);
  const Real low = where(a.high > b.high, detail::plus(none, a.low), detail::plus(none, b.low));
  return {maximum(a.high, b.high), low};
}

OPGEN_OF_TWO(twofold_minimum) { return -twofold_maximum(-a, -b); }

#undef OPGEN_OF_TWO

// ---- Scaled values

// size * scale. The scale is 1, except far out in a tail.
template <typename Real> struct Scaled {
  Real size, scale;
  Scaled() = default;
  OPGEN_INLINE explicit Scaled(Real size, Real scale = Real(1)) : size(size), scale(scale) {}
  OPGEN_INLINE explicit operator Real() const { return size * scale; }

  friend OPGEN_INLINE Scaled operator-(Scaled a) { return Scaled(-a.size, a.scale); }
  friend OPGEN_INLINE Scaled operator*(Scaled a, Real b) { return Scaled(a.size * b, a.scale); }
  friend OPGEN_INLINE Scaled operator*(Real a, Scaled b) { return b * a; }
  friend OPGEN_INLINE Scaled operator/(Scaled a, Real b) { return Scaled(a.size / b, a.scale); }

  friend OPGEN_INLINE Scaled operator*(Scaled a, Scaled b) {
    return Scaled(a.size * b.size, a.scale * b.scale);
  }
};

template <typename Real> OPGEN_INLINE auto divide(Scaled<Real> a, Real b) {
  return Scaled(divide(a.size, b), a.scale);
}

template <typename Real> OPGEN_INLINE auto divide_by_total(Scaled<Real> a, Real b) {
  return Scaled(divide_by_total(a.size, b), a.scale);
}

}  // namespace opgen

#endif
