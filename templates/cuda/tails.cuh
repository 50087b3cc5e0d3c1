// The functions whose tails fall exponentially. Each takes a Real or a Twofold, and gives a Scaled.
// A ROUGH one ignores the low word and never scales, so the compiler drops the work on both.
//
// The CPU's kernels use this file too. It follows twofold.cuh.
#ifndef OPGEN_TAILS_CUH
#define OPGEN_TAILS_CUH

namespace opgen {

namespace detail {

// Results of 16 bits would show neither a low word nor a scale, so the compiler drops both.
#ifdef OPGEN_SHORT_RESULTS
constexpr bool IS_PLAIN = true;
#else
constexpr bool IS_PLAIN = false;
#endif

// The CPU's sigmoid is shorter than a plain scaled one only if it is ROUGH. That of CUDA always is.
#ifdef OPGEN_CUH
template <Precision> constexpr bool TAKES_SIGMOID = IS_PLAIN;
#else
template <Precision P> constexpr bool TAKES_SIGMOID = P == ROUGH;
#endif

template <typename T> struct PlainOf { using Type = T; };
template <typename Real, typename Low> struct PlainOf<Twofold<Real, Low>> { using Type = Real; };

// y + slope * low, to first order. A large `low` is left by terms that cancelled or overflowed.
template <typename Real> OPGEN_INLINE Real corrected(Real y, Real slope, Twofold<Real> x) {
  if constexpr (IS_PLAIN) return y;
  return where(abs(x.low) < Real(IS_FLOAT32<Real> ? 0x1p-12 : 0x1p-27), fma(slope, x.low, y), y);
}

template <typename Real> OPGEN_INLINE Real corrected(Real y, Real, Real) { return y; }

// Whether x is so far to the left that a function has fallen to about 1e-28, or 1e-278 in float64.
template <typename Real> OPGEN_INLINE auto is_far(Real x, double in_float32, double in_float64) {
  if constexpr (IS_PLAIN) return Real(1) < Real(0);
  else return x < Real(IS_FLOAT32<Real> ? in_float32 : in_float64);
}

template <typename Real> OPGEN_INLINE auto exp_is_far(Real x) { return is_far(x, -64, -640); }
template <typename Real> OPGEN_INLINE auto normal_is_far(Real x) { return is_far(x, -11.5, -36); }
template <typename Real> OPGEN_INLINE auto gelu_is_far(Real x) { return is_far(x, -9, -20.5); }

// From a raised function, which is 2^32 times too large where it is `far`.
template <typename Real, typename Bool> OPGEN_INLINE Scaled<Real> lowered(Real size, Bool far) {
  return Scaled(size, where(far, Real(0x1p-32), Real(1)));
}

// A function that is exp(x) far to the left is f(x + LIFT) * DROP there. That sum is exact, and
// DROP is within 0.03 ULP of exp(-LIFT) in both types.
constexpr double LIFT = 22.640625, DROP = 1.469946388827852e-10;

template <typename Real> OPGEN_INLINE Real lifted(Real x) {
  return where(exp_is_far(x), x + Real(LIFT), x);
}

template <typename Real> OPGEN_INLINE Scaled<Real> dropped(Real size, Real x) {
  return Scaled(size, where(exp_is_far(x), Real(DROP), Real(1)));
}

template <typename Real> OPGEN_INLINE Real short_of_infinity(Real x) {
  return minimum(x, Real(IS_FLOAT32<Real> ? 0x1.fffffep127 : 0x1.fffffffffffffp1023));
}

template <typename Real> OPGEN_INLINE Twofold<Real> constant(double x, double float64_rest) {
  return {Real(x), Real(IS_FLOAT32<Real> ? x - double(float(x)) : float64_rest)};
}

// sqrt(8 / pi) * (x + 0.044715 * x^3), whose sigmoid is the gate of gelu's tanh form.
template <typename Real, typename Low> OPGEN_INLINE Twofold<Real> gelu_cubic(Twofold<Real, Low> x) {
  const Twofold linear = constant<Real>(1.5957691216057308, -9.96930880911092e-17);
  return x * (linear + constant<Real>(0.07135481627260025, -6.175149918e-19) * square(x));
}

#ifdef OPGEN_CUH  // The CPU has these of its own.
template <typename Real> OPGEN_INLINE Real raised_exp(Real x, bool far) {
  return exp(far ? x + Real(LIFT) : x) * (far ? Real(DROP * 0x1p32) : Real(1));
}

template <typename Real> OPGEN_INLINE Real raised_gaussian(Real x, bool far) {
  const Real a = minimum(fabs(x), Real(40)), half = Real(-0.5) * a, power = half * a;
  const Real y = raised_exp(power, far);
  return IS_PLAIN ? y : fma(y, fma(half, a, -power), y);
}

OPGEN_INLINE float raised_normal_tail(float x, bool far) {
  return quotient(raised_gaussian(x, far), bell_over_erfc(minimum(fabs(x), 40.0f) * 0.707106781f));
}

OPGEN_INLINE double raised_normal_tail(double x, bool far) {
  const Twofold u = twofold(fabs(x)) * constant<double>(0.7071067811865476, -4.833646656726e-17);
  const double y = erfc(u.high) * (far ? 0x1p32 : 1);
  return corrected(y, -2 * minimum(u.high, 40.0) * y, u);
}
#endif

// exp(-|x|), raised, which the functions of one x share. Where it is far, it vanishes beside 1.
template <typename Real, typename T, typename Bool> OPGEN_INLINE Real raised_decay(T x, Bool far) {
  const Real y = raised_exp(negative_abs(Real(x)), far);
  return corrected(y, copysign(y, -Real(x)), x);
}

template <typename Real, typename T> OPGEN_INLINE Real decay(T x) {
  return raised_decay<Real>(x, exp_is_far(negative_abs(Real(x))));
}

// sigmoid(-|x|) and sigmoid(-|gelu_cubic(x)|), raised. The CPU has its own for a plain x.
template <typename T, typename Bool> OPGEN_INLINE auto raised_sigmoid_tail(T x, Bool far) {
  using Real = typename PlainOf<T>::Type;
  const Real decay = raised_decay<Real>(x, far);
  return quotient(decay, decay + Real(1));
}

template <typename T, typename Bool> OPGEN_INLINE auto raised_gelu_tail(T x, Bool far) {
  return raised_sigmoid_tail(gelu_cubic(twofold(x)), far);
}

template <typename Real, typename T> OPGEN_INLINE Real sigmoid_distance(T x) {
  return raised_sigmoid_tail(x, exp_is_far(negative_abs(Real(x))));
}

template <typename Real, typename T> OPGEN_INLINE Real gelu_distance(T x) {
  return raised_gelu_tail(x, gelu_is_far(negative_abs(Real(x))));
}

// A function that rises from 0 to 1, from its distance to the limit on the side of x.
template <typename Real> OPGEN_INLINE Real gate(Real x, Real distance) {
  return by_sign(x, distance, Real(1) - distance);
}

// tanh(softplus(x)) is n / (n + 2), with n = exp(x) * (exp(x) + 2).
template <typename Real> OPGEN_INLINE Real tanh_softplus_distance(Real x, Real decay) {
  const Real twice = decay + decay, above = by_sign(x, fma(decay, decay, twice), twice * decay);
  return quotient(above, above + by_sign(x, Real(2), twice + Real(1)));
}

}  // namespace detail

#define OPGEN_TAIL                                                                              \
  template <Precision P = FINE, typename T, typename Real = typename detail::PlainOf<T>::Type>  \
  OPGEN_INLINE Scaled<Real>

OPGEN_TAIL scaled_exp(T x) {
  using namespace detail;
  if constexpr (P == ROUGH) return Scaled(exponential<P>(Real(x)));
  const Real y = exp(lifted(Real(x)));
  return dropped(corrected(y, short_of_infinity(y), x), Real(x));
}

OPGEN_TAIL scaled_expm1(T x) {
  const Real y = expm1(Real(x)), slope = detail::short_of_infinity(y) + Real(1);
  const Real better = detail::corrected(y, slope, x);
  return Scaled(where(better == y, y, better));  // For -0.
}

// log(1 + exp(x)). Where its slope counts, that is about its value.
OPGEN_TAIL scaled_softplus(T x) {
  using namespace detail;
  if constexpr (P == ROUGH) return Scaled(logaddexp(Real(x), Real(0)));
  const Real y = logaddexp(lifted(Real(x)), Real(0));
  return dropped(corrected(y, minimum(y, Real(1)), x), Real(x));
}

OPGEN_TAIL scaled_sigmoid(T x) {
  using namespace detail;
  if constexpr (TAKES_SIGMOID<P>) return Scaled(sigmoid<P>(Real(x)));
  return lowered(gate(Real(x), sigmoid_distance<Real>(x)), exp_is_far(Real(x)));
}

OPGEN_TAIL scaled_sigmoid_slope(T x) {
  using namespace detail;
  if constexpr (TAKES_SIGMOID<P>) return Scaled(sigmoid_slope<P>(Real(x)));
  const Real d = sigmoid_distance<Real>(x);
  return lowered(fma(-d, d, d), exp_is_far(negative_abs(Real(x))));
}

// Those two, of gelu_cubic(x).
OPGEN_TAIL scaled_gelu_sigmoid(T x) {
  using namespace detail;
  if constexpr (TAKES_SIGMOID<P>) return scaled_sigmoid<P>(gelu_cubic(twofold(x)));
  return lowered(gate(Real(x), gelu_distance<Real>(x)), gelu_is_far(Real(x)));
}

OPGEN_TAIL scaled_gelu_sigmoid_slope(T x) {
  using namespace detail;
  if constexpr (TAKES_SIGMOID<P>) return scaled_sigmoid_slope<P>(gelu_cubic(twofold(x)));
  const Real d = gelu_distance<Real>(x);
  return lowered(fma(-d, d, d), gelu_is_far(negative_abs(Real(x))));
}

OPGEN_TAIL scaled_tanh_softplus(T x) {
  using namespace detail;
  if constexpr (P == ROUGH) {
    const Real e = exponential<P>(minimum(Real(x), Real(20))), n = fma(e, e, e + e);
    return Scaled(quotient(n, n + Real(2)));
  }
  const Real d = tanh_softplus_distance(Real(x), decay<Real>(x));
  return lowered(gate(Real(x), d), exp_is_far(Real(x)));
}

// sigmoid_slope(2 * softplus(x)), which is (1 - tanh(softplus(x))^2) / 4.
OPGEN_TAIL scaled_tanh_softplus_slope(T x) {
  using namespace detail;
  const Real d = tanh_softplus_distance(Real(x), decay<Real>(x));
  const Real size = Real(0.25) * fma(-d, d, by_sign(Real(x), Real(1), d + d));
  return Scaled(size, where(exp_is_far(-Real(x)), Real(0x1p-64), Real(1)));
}

// erfc(-x / sqrt(2)). On the left, where its slope counts, that is about -x times its value.
OPGEN_TAIL scaled_twice_normal_cdf(T x) {
  using namespace detail;
  if constexpr (P == ROUGH) return Scaled(twice_normal_cdf<P>(Real(x)));
  const Real tail = raised_normal_tail(Real(x), normal_is_far(negative_abs(Real(x))));
  const Real left = corrected(tail, tail * minimum(-Real(x), Real(40)), x);
  return lowered(by_sign(Real(x), left, Real(2) - tail), normal_is_far(Real(x)));
}

// x * erfc(-x / sqrt(2)) / 2, for an x above -inf.
OPGEN_TAIL scaled_gelu(T x) {
#ifdef OPGEN_CUH
  return x * (Real(0.5) * scaled_twice_normal_cdf<P>(x));
#else
  return Scaled(P == ROUGH ? x * rough::twice_normal_cdf<true>(x) : detail::gelu(x));
#endif
}

// Its tanh form, likewise.
OPGEN_TAIL scaled_tanh_gelu(T x) {
#ifndef OPGEN_CUH
  if constexpr (P == FINE) return Scaled(detail::tanh_gelu(x));
#endif
  return x * scaled_gelu_sigmoid<P>(x);
}

// exp(-x^2 / 2)
OPGEN_TAIL scaled_gaussian(T x) {
  using namespace detail;
  if constexpr (P == ROUGH) return Scaled(gaussian<P>(Real(x)));
  const auto far = normal_is_far(negative_abs(Real(x)));
  const Real y = raised_gaussian(Real(x), far);
  return lowered(corrected(y, y * clip(-Real(x), Real(-40), Real(40)), x), far);
}

// The derivative of gelu, which as a formula is NaN at both infinities.
OPGEN_TAIL scaled_gelu_slope(T x) {
#ifdef OPGEN_CUH
  const Scaled<Real> pdf = Real(0.3989422804014327) * scaled_gaussian<P>(x);
  return Scaled(Real(0.5) * Real(scaled_twice_normal_cdf<P>(x)) + Real(x * pdf));
#else
  return Scaled(fma(x, Real(0), detail::gelu_slope<P>(x)));
#endif
}

OPGEN_TAIL scaled_erfc(T x) {
  const Twofold root_2 = detail::constant<Real>(1.4142135623730951, -9.667293313452913e-17);
  return scaled_twice_normal_cdf<P>(-twofold(x) * root_2);
}

#undef OPGEN_TAIL

}  // namespace opgen

#endif
