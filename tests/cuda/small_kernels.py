"""Hand-written kernels, and functions that launch them through a session."""

import math
import struct

import numpy as np

from opgen.runtime.cuda.session import open_session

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
ADD = kernel_text(
    """if (i >= p.n) return;
  const long long row = i / p.columns, column = i % p.columns;
  p.y[i] = p.x[row * p.x_row + column * p.x_column] + p.w[row * p.w_row + column * p.w_column];""",
    fields="float* w; long long columns, x_row, x_column, w_row, w_column;",
)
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


def compile_text(session, text):
    return session.device.compile([text], lambda: text, "probe")


def run(text, x, dtype=np.float32, block=(128, 1), grid=None, backend="cuda-sim"):
    """Launch a thread for each element of the dense `x`, and return y in x's shape."""
    dtype = np.dtype(dtype)
    with open_session(backend, [x]) as session:
        view = session.view(x)
        count = math.prod(view.shape)
        strides = tuple(step // view.dtype.itemsize * dtype.itemsize for step in view.strides)
        handle, pointer = session.empty(view.shape, dtype, strides)
        if count:
            grid = -(-count // math.prod(block)) if grid is None else grid
            params = struct.pack("QQq", view.pointer, pointer, count)
            session.launch(compile_text(session, text), grid, block, params)
        return session.result(handle)


def add(x, w, out=None, backend="cuda", through_temporary=False):
    """Return x + w for a float32 matrix x, and a w of its shape or 0-d, with any strides.

    With `through_temporary`, return 2 * (x + w) from two launches.
    """
    with open_session(backend, [x, w] if out is None else [x, w, out]) as session:
        first, second = session.view(x), session.view(w)
        rows, columns = first.shape
        count = rows * columns
        layout = (first.shape, first.dtype, (4 * columns, 4))
        handle, pointer = session.empty(*layout) if out is None else (0, session.view(out).pointer)
        total = session.empty(*layout)[1] if through_temporary else pointer
        steps = [step // 4 for step in (*first.strides, *(second.strides or (0, 0)))]
        params = struct.pack("QQqQ5q", first.pointer, total, count, second.pointer, columns, *steps)
        grid = -(-count // 128)
        session.launch(compile_text(session, ADD), grid, (128, 1), params)
        if through_temporary:
            params = struct.pack("QQq", total, pointer, count)
            session.launch(compile_text(session, DOUBLE), grid, (128, 1), params)
        return session.result(handle) if out is None else out
