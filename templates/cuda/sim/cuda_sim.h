// The part of CUDA C++ that opgen's kernels use, for a host compiler.
//
// A kernel's text is compiled inside the same unnamed namespace as these definitions. Its own
// overloads then join them as they would join CUDA's, and its __shared__ arrays have internal
// linkage, without which ASan gives them no redzones. No standard header is included, because
// parsing one takes longer than compiling a kernel.
#pragma once

#include "kernel.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so one copy serves them all.
#define __shared__ static

extern "C" __attribute__((visibility("default"))) opgen_sim::Kernel opgen_sim_kernel;

namespace {

typedef __SIZE_TYPE__ size_t;

constexpr const opgen_sim::Index& threadIdx = opgen_sim_kernel.thread;
constexpr const opgen_sim::Index& blockIdx = opgen_sim_kernel.block;
constexpr const opgen_sim::Index& blockDim = opgen_sim_kernel.block_size;
constexpr const opgen_sim::Index& gridDim = opgen_sim_kernel.grid_size;
constexpr int warpSize = 32;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

// The caller's line tells one barrier or shuffle from another.
inline void __syncthreads(int line = __builtin_LINE()) { opgen_sim_kernel.sync_block(false, line); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return opgen_sim_kernel.sync_block(vote, line);
}

inline int opgen_sim_lane() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }

template <typename T>
inline const unsigned long long* opgen_sim_post(unsigned members, T value, int line) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "shuffles move 4 or 8 bytes");
  if (members != 0xffffffffu) opgen_sim_kernel.fail("a shuffle needs the full mask", line);
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return opgen_sim_kernel.exchange(bits, line);
}

template <typename T>
inline T __shfl_sync(unsigned members, T value, int lane, int width = 32, int line = __builtin_LINE()) {
  if (lane < 0 || lane >= 32 || width != 32) opgen_sim_kernel.fail("a shuffle needs a lane of the warp", line);
  __builtin_memcpy(&value, opgen_sim_post(members, value, line) + lane, sizeof value);
  return value;
}

template <typename T>
inline T __shfl_up_sync(unsigned members, T value, unsigned by, int width = 32, int line = __builtin_LINE()) {
  const unsigned lane = opgen_sim_lane();
  return __shfl_sync(members, value, lane >= by ? lane - by : lane, width, line);
}

template <typename T>
inline T __shfl_xor_sync(unsigned members, T value, int lane_mask, int width = 32,
                         int line = __builtin_LINE()) {
  if (lane_mask < 0 || lane_mask >= width || width > 32) {
    opgen_sim_kernel.fail("a shuffle needs a lane mask below its width", line);
  }
  return __shfl_sync(members, value, opgen_sim_lane() ^ lane_mask, 32, line);
}

inline unsigned opgen_sim_lanes_with(const unsigned long long* posted, unsigned long long value) {
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(posted[lane] == value) << lane;
  return lanes;
}

inline unsigned __ballot_sync(unsigned members, int vote, int line = __builtin_LINE()) {
  return opgen_sim_lanes_with(opgen_sim_post(members, vote ? 1ull : 0ull, line), 1);
}

inline unsigned __match_any_sync(unsigned members, unsigned long long value, int line = __builtin_LINE()) {
  return opgen_sim_lanes_with(opgen_sim_post(members, value, line), value);
}

inline void __syncwarp(unsigned members = 0xffffffffu, int line = __builtin_LINE()) {
  opgen_sim_post(members, 0, line);
}

#define OPGEN_SIM_BIT_CAST(name, To, From)      \
  inline To name(From from) {                   \
    To to;                                      \
    __builtin_memcpy(&to, &from, sizeof to);    \
    return to;                                  \
  }
OPGEN_SIM_BIT_CAST(__int_as_float, float, int)
OPGEN_SIM_BIT_CAST(__uint_as_float, float, unsigned)
OPGEN_SIM_BIT_CAST(__float_as_int, int, float)
OPGEN_SIM_BIT_CAST(__float_as_uint, unsigned, float)
OPGEN_SIM_BIT_CAST(__longlong_as_double, double, long long)
OPGEN_SIM_BIT_CAST(__double_as_longlong, long long, double)

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return unsigned(((unsigned long long)high << 32 | low) >> by % 32);
}
inline float __frcp_rn(float x) { return 1 / x; }
// The hardware multiplies by a reciprocal, which it flushes to zero for a divisor above 2^126.
inline float __fdividef(float x, float y) {
  return __builtin_fabsf(y) > 0x1p126f ? x * __builtin_copysignf(0, y) : x / y;
}

#define OPGEN_SIM_MIN_MAX(T)                       \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; }
OPGEN_SIM_MIN_MAX(int)
OPGEN_SIM_MIN_MAX(unsigned)
OPGEN_SIM_MIN_MAX(long long)
OPGEN_SIM_MIN_MAX(unsigned long long)
inline int abs(int x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }
inline long long llabs(long long x) { return abs(x); }
inline float abs(float x) { return __builtin_fabsf(x); }
inline double abs(double x) { return __builtin_fabs(x); }

#define OPGEN_SIM_UNARY(name)                                      \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
#define OPGEN_SIM_BINARY(name)                                                 \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
#define OPGEN_SIM_TEST(name)                                \
  inline bool name(float x) { return __builtin_##name(x); } \
  inline bool name(double x) { return __builtin_##name(x); }

OPGEN_SIM_UNARY(fabs) OPGEN_SIM_UNARY(floor) OPGEN_SIM_UNARY(ceil) OPGEN_SIM_UNARY(trunc)
OPGEN_SIM_UNARY(rint) OPGEN_SIM_UNARY(nearbyint) OPGEN_SIM_UNARY(round) OPGEN_SIM_UNARY(sqrt)
OPGEN_SIM_UNARY(cbrt) OPGEN_SIM_UNARY(exp) OPGEN_SIM_UNARY(exp2) OPGEN_SIM_UNARY(expm1)
OPGEN_SIM_UNARY(log) OPGEN_SIM_UNARY(log2) OPGEN_SIM_UNARY(log10) OPGEN_SIM_UNARY(log1p)
OPGEN_SIM_UNARY(sin) OPGEN_SIM_UNARY(cos) OPGEN_SIM_UNARY(tan) OPGEN_SIM_UNARY(asin)
OPGEN_SIM_UNARY(acos) OPGEN_SIM_UNARY(atan) OPGEN_SIM_UNARY(sinh) OPGEN_SIM_UNARY(cosh)
OPGEN_SIM_UNARY(tanh) OPGEN_SIM_UNARY(asinh) OPGEN_SIM_UNARY(acosh) OPGEN_SIM_UNARY(atanh)
OPGEN_SIM_UNARY(erf) OPGEN_SIM_UNARY(erfc) OPGEN_SIM_UNARY(lgamma) OPGEN_SIM_UNARY(tgamma)
OPGEN_SIM_BINARY(pow) OPGEN_SIM_BINARY(atan2) OPGEN_SIM_BINARY(hypot) OPGEN_SIM_BINARY(fmod)
OPGEN_SIM_BINARY(fmin) OPGEN_SIM_BINARY(fmax) OPGEN_SIM_BINARY(copysign)
OPGEN_SIM_BINARY(nextafter)
OPGEN_SIM_TEST(isnan) OPGEN_SIM_TEST(isinf) OPGEN_SIM_TEST(isfinite) OPGEN_SIM_TEST(signbit)

inline float rsqrtf(float x) { return float(1 / sqrt(double(x))); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
// Without these, floats would silently pick one of the integer overloads or none.
inline float min(float x, float y) { return fmin(x, y); }
inline float max(float x, float y) { return fmax(x, y); }
inline double min(double x, double y) { return fmin(x, y); }
inline double max(double x, double y) { return fmax(x, y); }

// Narrows so that a second rounding, to a half type, gives what a single rounding would.
inline float opgen_sim_round_to_odd(double wide) {
  const float narrow = float(wide);
  if (narrow == wide || isnan(wide)) return narrow;
  return __uint_as_float((__float_as_uint(narrow) - (fabs(double(narrow)) > fabs(wide))) | 1);
}

template <typename Params>
Params opgen_sim_params_of(void (*kernel)(Params));

}  // namespace

#ifdef __ELF__
// The library's only zero-initialised data is the kernel's __shared__ variables.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
// Were there none at all, LLVM's linker would put __bss_start at the library's first byte.
__attribute__((visibility("default"))) char opgen_sim_spare_byte;
#define OPGEN_SIM_SHARED_RANGE __bss_start, _end
#else
#define OPGEN_SIM_SHARED_RANGE nullptr, nullptr
#endif

#ifdef OPGEN_SIM_SANITIZE
#define OPGEN_SIM_MAX_SHARED ~0u  // redzones count as shared memory here
#else
#define OPGEN_SIM_MAX_SHARED (48 * 1024 + 128)  // the slack is for the linker's padding

// -fsanitize=alignment calls this in place of UBSan's library, so the check costs no dependency.
struct opgen_sim_location {
  const char* file;
  int line;
};
__attribute__((used)) void opgen_sim_misaligned(const opgen_sim_location* where)
    asm("__ubsan_handle_type_mismatch_v1");
void opgen_sim_misaligned(const opgen_sim_location* where) {
  opgen_sim_kernel.fail("misaligned access", where->line);
}
#endif

// Follows the kernel's text. The arguments after the name are those of its __launch_bounds__.
#define OPGEN_SIM_EXPORT(name, ...)                                                           \
  namespace {                                                                                 \
  using opgen_sim_params = decltype(opgen_sim_params_of(name));                               \
  constexpr long long opgen_sim_bounds[] = {__VA_ARGS__};                                     \
  void opgen_sim_run(const void* opgen_sim_bytes) {                                           \
    name(*static_cast<const opgen_sim_params*>(opgen_sim_bytes));                             \
  }                                                                                           \
  }                                                                                           \
  opgen_sim::Kernel opgen_sim_kernel = {#name, opgen_sim_run, sizeof(opgen_sim_params),       \
                                        opgen_sim_bounds[0], OPGEN_SIM_MAX_SHARED,            \
                                        OPGEN_SIM_SHARED_RANGE};
