// Stands in for CUDA's header on the host: float16 as a storage type, with conversions only.
#pragma once

struct __half {
  unsigned short bits;
};
struct alignas(4) __half2 {
  __half x, y;
};

inline float __half2float(__half value) {
  const unsigned sign = unsigned(value.bits & 0x8000) << 16;
  const unsigned magnitude = value.bits & 0x7fff;
  if (magnitude >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | magnitude << 13);
  if (magnitude < 0x400) return __uint_as_float(sign | __float_as_uint(magnitude * 0x1p-24f));
  return __uint_as_float(sign | ((magnitude << 13) + (112 << 23)));
}

inline __half __float2half_rn(float value) {
  const unsigned magnitude = __float_as_uint(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return {0x7fff};
  unsigned bits;
  if (magnitude >= 0x47800000) {
    bits = 0x7c00;
  } else if (magnitude < 0x38800000) {
    // Floats near 0.5 are 2^-24 apart, as float16 subnormals are, so the addition rounds.
    bits = __float_as_uint(fabs(value) + 0.5f) - __float_as_uint(0.5f);
  } else {
    bits = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  return {static_cast<unsigned short>(bits | (__float_as_uint(value) >> 16 & 0x8000))};
}

inline __half __float2half(float value) { return __float2half_rn(value); }
inline __half __double2half(double value) { return __float2half_rn(opgen_sim_round_to_odd(value)); }
inline __half2 __floats2half2_rn(float x, float y) {
  return {__float2half_rn(x), __float2half_rn(y)};
}
inline float2 __half22float2(__half2 pair) { return {__half2float(pair.x), __half2float(pair.y)}; }
