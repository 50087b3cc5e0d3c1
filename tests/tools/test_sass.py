"""benchmarks/sass.py counts what a thread executes, on code whose shape is known."""

import numpy as np
import pytest

import opgen
from benchmarks import sass

SOURCE = """
extern "C" __global__ void packs(const float* x, float4* y, int n, float d) {
#pragma unroll
  for (int s = 0; s < 3; ++s) {
    const int i = threadIdx.x + 128 * s;
    if (i >= n) continue;
    const float* p = x + 4 * i;
    float4 v = {};
    if (size_t(p) % 16 == 0) {
      v = *reinterpret_cast<const float4*>(p);
    } else {
      const volatile float* q = p;
      v = {expf(q[0]), expf(q[1]), expf(q[2]), expf(q[3])};
    }
    y[i] = {v.x / d, v.y, v.z, v.w};
  }
}

extern "C" __global__ void passes(const float4* x, float4* y, int n) {
  float total = 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += 128) {
    const float4 v = x[i];
    total += v.x + v.y + v.z + v.w;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += 128) y[i] = {total, total, total, total};
}
"""
SLOW = "CALL.REL.NOINC `($__internal_0_$__cuda_sm3x_div_rn_noftz_f32_slowpath)"


@pytest.fixture
def tools():
    try:
        sass.Nvcc(), sass.tool("nvdisasm"), sass.tool("cuobjdump")
    except opgen.BackendUnavailable as problem:
        pytest.skip(str(problem))


def path_of(text):
    """Statements end in `;`. `1:` is a label, and `>1` names it."""
    lines = []
    for statement in map(str.strip, text.split(";")):
        if statement[1] == ":":
            lines.append(f".L_x_{statement[0]}:")
            statement = statement[2:]
        lines.append(f"  /*0000*/ {statement.replace('>', '.L_x_')} ;")
    return sass.aligned_path("\n".join(lines))


def test_compiled_kernels(tools):
    packs, passes = sass.read_source(SOURCE)
    counts = packs.counts()
    assert (counts.loaded, counts.stored, counts.checked_divisions) == (48, 48, 3)
    assert not any(each.opcode == "MUFU.EX2" or each.name == "CALL" for each in packs.path.code)
    assert (packs.spills, packs.path.loops) == (0, ())
    assert 8 <= packs.registers <= 32
    first, second = (sass.count(loop.code) for loop in passes.path.loops)
    assert (first.loaded, first.stored, second.loaded, second.stored) == (16, 0, 0, 16)
    assert passes.counts(10).instructions == (
        len(passes.path.code) + 10 * (first.instructions + second.instructions)
    )


@pytest.mark.parametrize(
    ("text", "instructions"),
    [
        ("@P0 BRA >1; FADD; FADD; BRA >2; 1: FMUL; 2: EXIT", 5),  # the dearer side
        ("@P0 EXIT; LDG.E.128; EXIT", 3),
        ("@P0 BRA >1; LDG.E.128; BRA >2; 1: LDG.E; LDG.E; LDG.E; LDG.E; 2: EXIT", 4),
        ("@P0 LDG.E.128; @P0 BRA >1; LDG.E; LDG.E; LDG.E; LDG.E; 1: EXIT", 3),
        ("@P0 LDG.E.128; ISETP P0, PT; @P0 BRA >1; FADD; 1: EXIT", 5),  # another condition
        ("@P0 BRA >1; LDG.E.U16; LDG.E.U16; LDG.E.U16; 1: EXIT", 5),  # strided, so no fallback
        (f"FCHK; @!P0 BRA >1; MOV; {SLOW}; 1: EXIT", 3),
        ("MOV; 1: FADD; @P0 BRA >1; EXIT", 2 + 10 * 2),
        ("MOV; 1: @P0 BRA >2; FADD; BRA >1; 2: EXIT", 3 + 10 * 3),
    ],
)
def test_the_path(text, instructions):
    assert len(path_of(text).executed(trips=10)) == instructions


@pytest.mark.parametrize(
    "text",
    [
        f"{SLOW}; EXIT",
        f"@P0 EXIT; LDG.E.128; {SLOW}; EXIT",
        "@P0 EXIT; CALL.REL.NOINC `(power); EXIT",
        "1: FADD; BRA >1",
        "BRX R2; EXIT",
        "MOV; 1: MOV; 2: FADD; @P0 BRA >2; @P1 BRA >1; EXIT",
    ],
)
def test_it_refuses_to_guess(text):
    with pytest.raises(sass.Unreadable):
        path_of(text).executed(trips=10)


def test_a_call_moves_each_element_once(tools):
    x = np.empty(1 << 20, np.float16)
    cost = sass.cost(opgen.ops.relu, x)
    (launch,), (kernel,) = cost.launches, cost.kernels
    threads, counts = launch.tasks * launch.block[0] * launch.block[1], kernel.counts()
    assert threads * counts.loaded == threads * counts.stored == x.nbytes
    assert cost.instructions_per_element(x.size) == threads * counts.instructions / x.size
