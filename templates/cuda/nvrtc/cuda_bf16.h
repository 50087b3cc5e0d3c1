// Stands in for the toolkit's header under NVRTC: bfloat16 as a storage type, with conversions only.
#pragma once

#include "gcc_builtins.h"

struct __nv_bfloat16 {
  unsigned short bits;
};
struct alignas(4) __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

__device__ __forceinline__ float __bfloat162float(__nv_bfloat16 value) {
  return __uint_as_float(unsigned(value.bits) << 16);
}

__device__ __forceinline__ __nv_bfloat16 __float2bfloat16_rn(float value) {
  __nv_bfloat16 result;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  const unsigned bits = __float_as_uint(value);
  result.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return result;
}

__device__ __forceinline__ __nv_bfloat16 __double2bfloat16(double value) {
#if __CUDA_ARCH__ >= 900
  __nv_bfloat16 result;
  asm("cvt.rn.bf16.f64 %0, %1;" : "=h"(result.bits) : "d"(value));
  return result;
#else
  // Rounding to the nearest float could make a tie where there was none. Rounding to odd cannot.
  const float truncated = __double2float_rz(value);
  return __float2bfloat16_rn(__uint_as_float(__float_as_uint(truncated) | (truncated != value)));
#endif
}

__device__ __forceinline__ __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
#if __CUDA_ARCH__ >= 800
  __nv_bfloat162 pair;
  unsigned& word = reinterpret_cast<unsigned&>(pair);
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));  // the upper half comes first
  return pair;
#else
  return {__float2bfloat16_rn(x), __float2bfloat16_rn(y)};
#endif
}
