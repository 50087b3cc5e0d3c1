// The built-ins that nvcc takes from its host compiler, and that NVRTC lacks.
#pragma once

// NVRTC's front end has these two constants. Its early CUDA 12 releases lack __builtin_bit_cast.
#define __builtin_huge_val() double(__INFINITY__)
#define __builtin_nan(payload) double(__NAN__)
#define __builtin_memcpy memcpy
