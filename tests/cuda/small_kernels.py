"""Hand-written kernels, and functions that launch them on the simulator."""

import math

import numpy as np

from opgen.plan.encoding import pack
from opgen.runtime.cuda import simulator
from opgen.runtime.native import loader

TEMPLATE = """\
#include <cuda_fp16.h>
#include <cuda_bf16.h>
{helpers}
struct Params {{ {source}* x; {target}* y; long long n; {fields} }};
extern "C" __global__ void __launch_bounds__({bound}) probe(const Params p) {{
  const int t = threadIdx.y * blockDim.x + threadIdx.x;
  const long long i = (long long)blockIdx.x * blockDim.x * blockDim.y + t;
  {body}
}}
"""


def kernel_text(body, source="float", target="float", helpers="", fields="", bound=256):
    return TEMPLATE.format(
        body=body, source=source, target=target, helpers=helpers, fields=fields, bound=bound
    )


DOUBLE = kernel_text("if (i < p.n) p.y[i] = 2 * p.x[i];")
OVERRUN = kernel_text("if (i <= p.n) p.y[i] = 2 * p.x[min(i, p.n - 1)];")
BLOCK_SUM = kernel_text(
    "p.y[i] = block_sum(p.x[i], t);",
    helpers="""
template <typename T> __device__ __forceinline__ T block_sum(T value, int t) {
  __shared__ T partial[32];
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) value += __shfl_xor_sync(0xffffffffu, value, mask);
  if (t % 32 == 0) partial[t / 32] = value;
  __syncthreads();
  T total = 0;
  for (int warp = 0; warp < blockDim.x * blockDim.y / 32; ++warp) total += partial[warp];
  return total;
}""",
    bound=1024,
)
# The volatile pointer hides the array's size from UBSan, so that only a redzone can tell.
SHARED_OVERRUN = BLOCK_SUM.replace(
    "if (t % 32 == 0) partial[t / 32] = value;", "T* volatile hidden = partial; hidden[t] = value;"
)


def launch(text, grid, block, words, device=None):
    """Have the executor run a plan of one launch on the simulator."""
    device = device or simulator.device()
    kernel = device.kernel([text], lambda: text, "probe")
    plan = pack([0, 0, 0, 0, 1, False, grid, *block, False, 0, len(words), 0, *words])
    executor = loader.load()
    if executor.opgen_run(plan, pack([*device.head, kernel]), None, None):
        raise RuntimeError(executor.opgen_error().decode())


def run(text, x, dtype=np.float32, block=(128, 1), device=None):
    """Launch a thread for each element of the contiguous `x`, and return y in x's shape."""
    y = np.empty(x.shape, dtype)
    y.reshape(-1).view(np.uint8).fill(0xFF)
    grid = -(-x.size // math.prod(block))
    launch(text, grid, block, [x.ctypes.data, y.ctypes.data, x.size], device)
    return y
