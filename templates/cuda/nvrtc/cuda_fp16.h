// Stands in for the toolkit's header under NVRTC: float16 as a storage type, with conversions only.
#pragma once

#include "gcc_builtins.h"

struct __half {
  unsigned short bits;
};
struct alignas(4) __half2 {
  __half x, y;
};

__device__ __forceinline__ float __half2float(__half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

__device__ __forceinline__ __half __float2half_rn(float value) {
  __half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

__device__ __forceinline__ __half __double2half(double value) {
  __half result;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(result.bits) : "d"(value));
  return result;
}

__device__ __forceinline__ __half2 __floats2half2_rn(float x, float y) {
  __half2 pair;
  unsigned& word = reinterpret_cast<unsigned&>(pair);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));  // the upper half comes first
#else
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(__float2half_rn(x).bits), "h"(__float2half_rn(y).bits));
#endif
  return pair;
}
