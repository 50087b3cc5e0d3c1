// The functions whose tails fall exponentially. Each takes a Real or a Twofold, and gives a Scaled.
// A ROUGH one ignores the low word and never scales, so the compiler drops the work on both.
//
// The CPU's kernels use this file too. It follows twofold.cuh.
#ifndef OPGEN_TAILS_CUH
#define OPGEN_TAILS_CUH

namespace opgen {

namespace detail {

template <typename T> struct PlainOf { using Type = T; };
template <typename Real, typename Low> struct PlainOf<Twofold<Real, Low>> { using Type = Real; };
template <typename T> using Plain = typename PlainOf<T>::Type;

// y + slope * low, to first order. A large `low` is left by terms that cancelled or overflowed.
template <Precision P, typename Real> OPGEN_INLINE Real corrected(Real y, Real slope, Real low) {
  if constexpr (P == ROUGH) return y;
  const Real small = where(abs(low) < Real(IS_FLOAT32<Real> ? 0x1p-12 : 0x1p-27), low, Real(0));
  return fma(slope, small, y);
}

template <Precision P, typename Real> OPGEN_INLINE Real corrected(Real y, Real, Nothing) {
  return y;
}

template <typename Real> OPGEN_INLINE Real short_of_infinity(Real x) {
  return minimum(x, Real(IS_FLOAT32<Real> ? 0x1p127 : 0x1p1023));
}

// DROP is within 0.03 ULP of exp(-LIFT) in both types.
constexpr double LIFT = 22.640625, DROP = 1.469946388827852e-10;

// Far to the left each function is exp(x), and so it is f(x + LIFT) * DROP. That sum is exact.
template <Precision P, typename Real> struct Lifted {
  Real x, scale;

  OPGEN_INLINE explicit Lifted(Real given) : x(given), scale(1) {
    if constexpr (P == ROUGH) return;
    const auto far = given < Real(IS_FLOAT32<Real> ? -64 : -640);
    x = where(far, given + Real(LIFT), given), scale = where(far, Real(DROP), Real(1));
  }
};

// exp(-|x|), which the functions of one x share. Where it is scaled, its size vanishes beside 1.
template <Precision P, typename Real, typename Low>
OPGEN_INLINE Scaled<Real> decay(Twofold<Real, Low> x) {
  const Lifted<P, Real> lifted(negative_abs(x.high));
  const Real size = exp_of_negative<P>(lifted.x);
  return Scaled(corrected<P>(size, by_sign(x.high, size, -size), x.low), lifted.scale);
}

// A function that rises from 0 to 1, from its distance to the limit on the side of x.
template <typename Real> OPGEN_INLINE Scaled<Real> gate(Real x, Real distance, Real scale) {
  return Scaled(by_sign(x, distance, Real(1) - distance), by_sign(x, scale, Real(1)));
}

// That distance for tanh(softplus(x)), which is n / (n + 2) with n = exp(x) * (exp(x) + 2).
template <typename Real> OPGEN_INLINE Real tanh_softplus_distance(Real x, Real decay) {
  const Real twice = decay + decay, above = by_sign(x, fma(decay, decay, twice), twice * decay);
  return quotient(above, above + by_sign(x, Real(2), twice + Real(1)));
}

// The normal distribution's functions take a power of two by which to raise their tails.
template <Precision P, typename Real> struct Raised {
  Real factor, scale;

  OPGEN_INLINE explicit Raised(Real x) : factor(1), scale(1) {
    if constexpr (P == ROUGH) return;
    const auto far = x < Real(IS_FLOAT32<Real> ? -11.5 : -36);
    factor = where(far, Real(0x1p32), Real(1)), scale = where(far, Real(0x1p-32), Real(1));
  }
};

}  // namespace detail

#ifdef OPGEN_CUH
// The CPU has these two of its own. They are exp(-x^2 / 2) and erfc(-x / sqrt(2)), times `factor`.
template <Precision P, typename Real> OPGEN_INLINE Real gaussian(Real x, Real factor) {
  const Real a = minimum(fabs(x), Real(40)), half = Real(-0.5) * a, power = half * a;
  const bool far = factor > Real(1);
  const Real y = exp(far ? power + Real(detail::LIFT) : power);
  const Real size = far ? y * (factor * Real(detail::DROP)) : y;
  return P == ROUGH ? size : fma(size, fma(half, a, -power), size);
}

template <Precision P> OPGEN_INLINE float twice_normal_cdf(float x, float factor) {
  const float divisor = bell_over_erfc(minimum(fabs(x), 40.0f) * 0.707106781f);
  const float tail = detail::quotient(gaussian<P>(x, factor), divisor);
  return x < 0.0f ? tail : 2.0f - tail;
}

template <Precision P> OPGEN_INLINE double twice_normal_cdf(double x, double factor) {
  const Twofold u = twofold(-x) * Twofold(0.7071067811865476, -4.833646656726457e-17);
  const double y = erfc(u.high) * factor;
  return detail::corrected<P>(y, -2 * clip(u.high, 0.0, 40.0) * y, u.low);
}
#endif

#define OPGEN_TAIL                                                                \
  template <Precision P = FINE, typename T, typename Real = detail::Plain<T>>     \
  OPGEN_FUNCTION Scaled<Real>

OPGEN_TAIL scaled_exp(T x) {
  const detail::Lifted<P, Real> lifted{Real(x)};
  const Real y = detail::exponential<P>(lifted.x);
  return Scaled(detail::corrected<P>(y, detail::short_of_infinity(y), twofold(x).low), lifted.scale);
}

OPGEN_TAIL scaled_expm1(T x) {
  const Real y = expm1(Real(x)), slope = detail::short_of_infinity(y) + Real(1);
  return Scaled(copysign(detail::corrected<P>(y, slope, twofold(x).low), y));  // For -0.
}

OPGEN_TAIL scaled_sigmoid(T x) {
  if constexpr (P == ROUGH) return Scaled(sigmoid<P>(Real(x)));
  const Scaled e = detail::decay<P>(twofold(x));
  return detail::gate(Real(x), detail::quotient(e.size, e.size + Real(1)), e.scale);
}

OPGEN_TAIL scaled_sigmoid_slope(T x) {
  if constexpr (P == ROUGH) return Scaled(sigmoid_slope<P>(Real(x)));
  const Scaled e = detail::decay<P>(twofold(x));
  const Real distance = detail::quotient(e.size, e.size + Real(1));
  return Scaled(fma(-distance, distance, distance), e.scale);
}

OPGEN_TAIL scaled_softplus(T x) {
  const detail::Lifted<P, Real> lifted{Real(x)};
  const Real y = logaddexp(lifted.x, Real(0));
  return Scaled(detail::corrected<P>(y, minimum(y, Real(1)), twofold(x).low), lifted.scale);
}

OPGEN_TAIL scaled_tanh_softplus(T x) {
  const Scaled e = detail::decay<P>(twofold(x));
  return detail::gate(Real(x), detail::tanh_softplus_distance(Real(x), e.size), e.scale);
}

// sigmoid_slope(2 * softplus(x)), which is (1 - tanh(softplus(x))^2) / 4.
OPGEN_TAIL scaled_tanh_softplus_slope(T x) {
  const Scaled e = detail::decay<P>(twofold(x));
  const Real distance = detail::tanh_softplus_distance(Real(x), e.size);
  const Real size = fma(-distance, distance, detail::by_sign(Real(x), Real(1), distance + distance));
  return Scaled(Real(0.25) * size, detail::by_sign(Real(x), Real(1), e.scale * e.scale));
}

// erfc(-x / sqrt(2)). On the left, where its slope counts, that is about -x times its value.
OPGEN_TAIL scaled_twice_normal_cdf(T x) {
  const detail::Raised<P, Real> raised(detail::negative_abs(Real(x)));
  const Real y = twice_normal_cdf<P>(Real(x), raised.factor);
  const Real slope = y * clip(-Real(x), Real(0), Real(40));
  const Real scale = detail::by_sign(Real(x), raised.scale, Real(1));
  return Scaled(detail::corrected<P>(y, slope, twofold(x).low), scale);
}

// exp(-x^2 / 2)
OPGEN_TAIL scaled_gaussian(T x) {
  const detail::Raised<P, Real> raised(detail::negative_abs(Real(x)));
  const Real y = gaussian<P>(Real(x), raised.factor);
  const Real slope = y * clip(-Real(x), Real(-40), Real(40));
  return Scaled(detail::corrected<P>(y, slope, twofold(x).low), raised.scale);
}

OPGEN_TAIL scaled_erfc(T x) {
  constexpr double ROOT_2 = 1.4142135623730951, FLOAT32_REST = ROOT_2 - double(float(ROOT_2));
  const Real rest(detail::IS_FLOAT32<Real> ? FLOAT32_REST : -9.667293313452913e-17);
  return scaled_twice_normal_cdf<P>(-twofold(x) * Twofold(Real(ROOT_2), rest));
}

#undef OPGEN_TAIL

}  // namespace opgen

#endif
