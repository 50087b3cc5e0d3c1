"""The simulator runs right kernels as a GPU would, and exposes wrong ones."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import sanitizers
from numpy.testing import assert_allclose, assert_array_equal
from small_kernels import BLOCK_SUM, DOUBLE, kernel_text, launch, run

from opgen import ops
from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime.backends import probe
from opgen.runtime.compiler import find_compiler
from opgen.runtime.cuda import simulator

HALF_TYPES = [
    (np.float16, "__half", "__half2float", "__float2half_rn", "__double2half"),
    (
        ml_dtypes.bfloat16,
        "__nv_bfloat16",
        "__bfloat162float",
        "__float2bfloat16_rn",
        "__double2bfloat16",
    ),
]


def ramp(count):
    return np.arange(count, dtype=np.float32) % 1000


def block_sums(x, size):
    return np.repeat(x.reshape(-1, size).sum(axis=1), size)


def skip_misalignment_under_clang(finding):
    if "misaligned" in finding and "clang" in Path(find_compiler().command[0]).resolve().name:
        pytest.skip("older clangs do not check the alignment of a struct that is copied")


def python(code, env=None):
    return subprocess.run(
        [
            sys.executable,
            "-c",
            f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{code}",
        ],
        env=env,
        cwd=sanitizers.ROOT,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("shape", [(), (1,), (129,), (7, 300)])
def test_plain_kernel(shape):
    x = ramp(math.prod(shape)).reshape(shape)
    y = run(DOUBLE, x)
    assert type(y) is np.ndarray
    assert_array_equal(y, 2 * x, strict=True)


def test_fresh_outputs_hold_nan(monkeypatch):
    monkeypatch.setattr("opgen.runtime.executable.run", lambda *_: None)
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64):
        x = ramp(24).astype(dtype).reshape(2, 3, 4).transpose(1, 2, 0)
        y = ops.relu(x, backend="cuda-sim")
        assert y.strides == x.strides and np.isnan(y).all()


@pytest.mark.parametrize("block", [(32, 1), (8, 12), (32, 8), (1024, 1)])
def test_barriers_shuffles_and_shared_memory(block):
    x = ramp(3 * math.prod(block))
    assert_array_equal(run(BLOCK_SUM, x, block=block), block_sums(x, math.prod(block)))


def test_portable_fibers_agree():
    x, portable = ramp(384), simulator.device("-DOPGEN_SIM_UCONTEXT")
    assert_array_equal(run(BLOCK_SUM, x, device=portable), block_sums(x, 128))


def test_shuffles_move_eight_bytes_and_idle_warps_may_exit():
    body = "if (t >= 64) return; p.y[i] = __shfl_xor_sync(0xffffffffu, p.x[i], 5);"
    x = np.arange(256) * (2**40 + 1)
    y = run(kernel_text(body, "long long", "long long"), x, np.int64)
    index = np.arange(256)
    assert_array_equal(y, np.where(index % 128 < 64, x[index ^ 5], -1))


@pytest.mark.parametrize(("dtype", "name", "widen", "narrow", "narrow_double"), HALF_TYPES)
def test_half_conversions_round_once_to_even(dtype, name, widen, narrow, narrow_double):
    def convert(function, source, target, x, result):
        text = kernel_text(f"if (i < p.n) p.y[i] = {function}(p.x[i]);", source, target)
        return run(text, x, result)

    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    assert_array_equal(convert(widen, name, "float", every, np.float32), wide)

    with np.errstate(all="ignore"):
        finite = wide[: 2**15][np.isfinite(wide[: 2**15])].astype(np.float64)
        above = np.append(finite[1:], 2 * finite[-1] - finite[-2])
        ties = (finite + above) / 2
        x = ties.astype(np.float32)
        x = np.concatenate([wide, x, -x, np.nextafter(x, 0), np.nextafter(x, np.inf), x * 1e9])
        got, expected = convert(narrow, "float", name, x, dtype), x.astype(dtype)
    assert_array_equal(got.astype(np.float32), expected.astype(np.float32))
    assert_array_equal(np.signbit(got[~np.isnan(x)]), np.signbit(x[~np.isnan(x)]))

    # Rounding these to float32 first would make ties of them.
    near = np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    got = convert(narrow_double, "double", name, near, dtype).astype(np.float64)
    assert_array_equal(got, np.concatenate([finite, finite[1:], [np.inf]]))


def test_math_keeps_floats_as_floats_and_does_not_contract():
    body = """const float x = p.x[i];
      static_assert(sizeof(exp(x) + expm1(x) + rsqrt(x) + fma(x, x, x) + fmod(x, x)) == 4);
      p.y[i] = i % 2 ? erfc(x) + rsqrt(x) : x * x - p.x[i + 1];"""
    x = np.linspace(0.1, 3, 128, dtype=np.float32)
    x[1::2] = x[::2] * x[::2]
    y = run(kernel_text(body), x)
    assert_array_equal(y[::2], 0)
    assert_allclose(y[1::2], [math.erfc(v) + float(v) ** -0.5 for v in x[1::2]], rtol=3e-7)


@pytest.mark.parametrize("writer", [0, 127])
def test_a_missing_barrier_gives_nan_whichever_thread_writes(writer):
    body = "__shared__ float first; if (t == %d) first = p.x[i]; %s p.y[i] = first;"
    x = ramp(256)
    right = run(kernel_text(body % (writer, "__syncthreads();")), x)
    assert_array_equal(right, np.repeat(x[writer::128], 128))
    assert np.isnan(run(kernel_text(body % (writer, "")), x)).any()


def test_a_missing_barrier_before_reuse_gives_a_wrong_result():
    body = "p.y[i] = block_sum(p.x[i], t); %s p.y[i] += block_sum(-p.x[i], t);"
    x = ramp(256)

    def twice(between):
        return run(BLOCK_SUM.replace("p.y[i] = block_sum(p.x[i], t);", body % between), x)

    assert not twice("__syncthreads();").any()
    assert twice("").any()


def test_unwritten_outputs_and_shared_memory_are_nan():
    body = """__shared__ float stale[128];
      if (blockIdx.x == 0) stale[t] = 1; else p.y[i] = stale[t] + 1;"""
    assert np.isnan(run(kernel_text(body), ramp(256))).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (t < 64) __syncthreads();", "divergent barrier in block 0.*has exited.*line 8"),
        ("if (t % 2) __syncthreads();\nelse __syncthreads();", "divergent barrier.*line 8.*line 9"),
        ("if (i != 200) p.y[i] = __shfl_xor_sync(~0u, 1.f, 1);", "divergent shuffle in block 1"),
        ("p.y[i] = __shfl_xor_sync(0xffffu, 1.f, 1);", "full mask"),
        ("*(uint4*)p.y = *(uint4*)(p.x + 1);", "misaligned access, at line 8"),
        (
            "struct alignas(16) Pack { float v[4]; }; *(Pack*)(p.y + 2) = Pack{{1, 2, 3, 4}};",
            "misaligned access",
        ),
        ("__shared__ float big[12400]; big[t] = 1; p.y[i] = big[p.n];", "exceed 48 KiB"),
    ],
)
def test_faults_are_reported_and_leave_the_simulator_usable(body, message):
    skip_misalignment_under_clang(message)
    x = ramp(256)
    with pytest.raises(RuntimeError, match=f"kernel probe: .*{message}"):
        run(kernel_text(body), x)
    assert_array_equal(run(BLOCK_SUM, x), block_sums(x, 128))


@pytest.mark.parametrize(
    ("grid", "block", "size", "message"),
    [
        (0, (32, 1), 24, "a grid holds"),
        (2**31, (32, 1), 24, "a grid holds"),
        (1, (33, 1), 24, "whole warps"),
        (1, (64, 32), 24, "whole warps"),
        (1, (512, 1), 24, "launch bound of 256"),
        (1, (32, 1), 32, "32 bytes of parameters for a struct of 24"),
    ],
)
def test_launch_limits(grid, block, size, message):
    with pytest.raises(RuntimeError, match=message):
        launch(DOUBLE, grid, block, [0] * (size // 8))


def test_threads_share_a_kernel():
    inputs = [ramp(2**15) + offset for offset in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: run(BLOCK_SUM, x), inputs)):
            assert_array_equal(y, block_sums(x, 128))


def test_source_is_rendered_only_on_a_miss():
    kernel = simulator.device().kernel([DOUBLE], lambda: DOUBLE, "probe")
    for device in (simulator.device(), simulator.device.__wrapped__()):
        assert device.kernel([DOUBLE], pytest.fail, "probe") == kernel


def test_source_that_does_not_compile():
    with pytest.raises(CompileError, match=r"probe\.cu:8.*undeclared_name"):
        run(kernel_text("undeclared_name();"), ramp(1))


def test_the_simulator_loads_no_gpu_library():
    done = python(
        "from small_kernels import *; run(DOUBLE, np.ones(3, 'f'))\n"
        "print(sorted({'pycuda', 'cuda.bindings', 'torch', 'cupy'} & set(sys.modules)))"
    )
    assert done.stdout == "[]\n", done.stderr
    assert "compiled with" in probe("cuda-sim")


def test_sanitizing_without_asan_says_what_to_preload(monkeypatch):
    monkeypatch.setenv("OPGEN_SIM_SANITIZE", "1")
    with pytest.raises(BackendUnavailable, match="LD_PRELOAD"):
        run(kernel_text("p.y[0] = 17;"), ramp(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "count", "finding"),
    [
        ("BLOCK_SUM", 256, None),
        ("OVERRUN", 100, "heap-buffer-overflow"),
        ("OVERRUN", 100_000, "heap-buffer-overflow"),
        (
            "SHARED_OVERRUN",
            256,
            "global-buffer-overflow",
        ),
        ("kernel_text('*(uint4*)p.y = *(uint4*)(p.x + 1);')", 256, "misaligned address"),
        ("kernel_text('p.y[0] = int(p.n) * 16777216;')", 256, "signed integer overflow"),
    ],
)
def test_sanitizers(text, count, finding):
    skip_misalignment_under_clang(finding or "")
    environment = sanitizers.environment()
    if environment is None:
        pytest.skip("the C++ compiler has no libasan.so")
    code = f"from small_kernels import *; print(run({text}, np.ones({count}, 'f')).sum())"
    done = python(code, environment)
    if finding is None:
        assert (done.returncode, done.stderr, done.stdout) == (0, "", f"{128.0 * count}\n")
    else:
        assert done.returncode != 0
        assert finding in done.stderr
