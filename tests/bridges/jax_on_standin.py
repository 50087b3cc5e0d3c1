"""Runs the custom calls that JAX lowers for CUDA through the handler, on the stand-in driver.

XLA cannot run there, so `xla_frame.c` takes its place. The stand-in runs nothing until a stream is
waited for, so a kernel on any other stream than XLA's would leave NaNs.
"""

import ctypes
import re
from pathlib import Path

import jax
import numpy as np
from jax_support import DY, WEIGHT, X, normal, rms_norm

from opgen import ops
from opgen.bridges.jax import handler
from opgen.runtime import compiler
from opgen.runtime.cuda.driver import Memory, check, cuda, get_gpu

TYPES = {
    "i1": ("bool", 1),
    "i32": ("i4", 4),
    "ui8": ("u1", 6),
    "ui32": ("u4", 8),
    "f32": ("f4", 11),
}
NON_BLOCKING = 1

source = Path(__file__).with_name("xla_frame.c").read_text()
flags = [f"-I{jax.ffi.include_dir()}"]
frame = ctypes.CDLL(str(compiler.library([source, jax.__version__], lambda: source, flags, "c")))
frame.call.restype = ctypes.c_char_p


def counter(name):
    return ctypes.CDLL("libcuda.so.1").standin_counter(name.encode())


def lowered(f, *arguments):
    """The text, the count of numbers, and the types of the operands and of the results."""
    module = jax.jit(f).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    (line,) = [each for each in module.splitlines() if "custom_call @opgen" in each]
    text, numbers = re.search(r'call = "(.*?)", numbers = (\d+)', line).groups()
    operands, results = (
        [(tuple(map(int, sizes.split("x")[:-1])), *TYPES[name]) for sizes, name in found]
        for side in line.rpartition("} :")[2].split("->")
        for found in [re.findall(r"tensor<((?:\d+x)*)(\w+)>", side)]
    )
    return text.encode(), int(numbers), operands, results


def run(call, arrays, ordinal=0, offset=0):
    """Gives the results, and how often the handler waited for the GPU or allocated there."""
    text, numbers, operands, results = call
    with (gpu := get_gpu(ordinal)):
        stream = int(check(cuda.cuStreamCreate(NON_BLOCKING), "make a stream"))
        hosts = [np.array(each, kind[1]) for each, kind in zip(arrays, operands, strict=True)]
        hosts += [np.empty(shape, dtype) for shape, dtype, _ in results]
        memory = [Memory(gpu, each.nbytes + offset, stream) for each in hosts]
        for host, device in zip(hosts[: len(operands)], memory):
            check(cuda.cuMemcpyHtoDAsync(device.pointer, host.ctypes.data, host.nbytes, stream), "")
        sizes = [np.array(each.shape, np.int64) for each in hosts]
        rows = zip(operands + results, memory, sizes)
        words = np.array([(t[2], m.pointer + offset, len(s), s.ctypes.data) for t, m, s in rows])
        before = counter("syncs"), counter("allocations")
        long, pointer = ctypes.c_long, ctypes.c_void_p
        error = frame.call(
            *(handler.load().opgen_xla_cuda, pointer(stream), ordinal, text, long(len(text))),
            *(long(numbers), pointer(words.ctypes.data), long(len(operands)), long(len(results))),
        )
        costs = counter("syncs") - before[0], counter("allocations") - before[1]
        if error:
            return error.decode()
        for host, device in list(zip(hosts, memory))[len(operands) :]:
            check(cuda.cuMemcpyDtoHAsync(host.ctypes.data, device.pointer, host.nbytes, stream), "")
        check(cuda.cuStreamSynchronize(stream), "finish")
    return hosts[len(operands) :], costs


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, equal_nan=False)


forward = lowered(ops.rms_norm, X, WEIGHT)
for ordinal in (0, 1, 0):
    (y,), costs = run(forward, [X, WEIGHT], ordinal)
    assert_close(y, rms_norm(X, WEIGHT))
    assert costs == (0, 0)
assert counter("modules") == 2
assert "not aligned" in run(forward, [X, WEIGHT], offset=4)
assert "does not have the operands" in run(forward, [X[:2], WEIGHT])

tall, dy = normal(600, 8), normal(600, 8, seed=1)
(dx, dweight, _scratch), costs = run(
    lowered(ops.rms_norm_grad, tall, WEIGHT, dy), [tall, WEIGHT, dy]
)
for found, expected in zip((dx, dweight), jax.vjp(rms_norm, tall, WEIGHT)[1](dy)):
    assert_close(found, expected)
assert costs == (0, 0)

drop = lowered(lambda x, p, key: ops.dropout(x, p, seed=key), DY, 0.5, jax.random.PRNGKey(0))
for p, seed in ((0.5, 7), (0.25, 5 << 32 | 9)):
    (y, mask), costs = run(drop, [DY, p, divmod(seed, 2**32)])
    np.testing.assert_array_equal(mask, ops.dropout(DY, p, seed=seed, backend="numpy")[1])
    assert_close(y, DY * mask / (1 - p))
    assert costs[0] > 0
assert "dropout requires 0 <= p <= 1" in run(drop, [DY, 2.0, (0, 0)])
print("done")
