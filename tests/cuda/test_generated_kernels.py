"""The generated CUDA kernels under the sanitizers, and with faults planted in them."""

import subprocess
import sys

import numpy as np
import pytest
import sanitizers

import opgen
from opgen.codegen.code import Code

WORKLOAD = """
import numpy as np
from opgen import ops

rng = np.random.default_rng(0)
for shape, axis in [((3, 5), -1), ((5, 1031), -1), ((2, 20001), -1), ((300, 13), 0)]:
    x, dy = rng.standard_normal((2, *shape)).astype("f")
    x, dy, w = x.copy(), dy.copy(), np.ones(shape[axis], "f")
    calls = [
        lambda **k: ops.layer_norm_grad(x, w, w, dy, axis=axis, **k),
        lambda **k: ops.dropout(x.astype("e")[:, 1:], seed=1, **k),
    ]
    for call in calls:
        for got, expected in zip(call(backend="cuda-sim"), call(backend="numpy")):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4)
"""
OVERRUN = """
from opgen.codegen.code import Code
Code.key = lambda *_, key=Code.key: [*key(*_), "overrun"]
Code.source = lambda *_, source=Code.source: source(*_).replace("left >= PACK", "left > 0")
"""


def sanitized(script):
    environment = sanitizers.environment() or pytest.skip("the compiler has no ASan and UBSan")
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_every_form_of_kernel_is_clean_under_the_sanitizers():
    done = sanitized(WORKLOAD)
    assert done.returncode == 0 and "runtime error" not in done.stderr, done.stderr


def test_the_sanitizers_catch_an_overrun_in_a_generated_kernel():
    call = (
        "import numpy\nfrom opgen import ops\nops.relu(numpy.ones(1031, 'f'), backend='cuda-sim')"
    )
    assert "heap-buffer-overflow" in sanitized(OVERRUN + call).stderr


def test_the_simulator_exposes_a_missing_barrier_in_a_generated_kernel(monkeypatch):
    def total():
        op = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = x - sum(x, -1)")
        return op(np.ones((4, 4096), "f"), backend="cuda-sim")

    assert (total() == -4095).all()
    key, source = Code.key, Code.source
    monkeypatch.setattr(Code, "key", lambda *args: [*key(*args), "no barrier"])
    monkeypatch.setattr(Code, "source", lambda *a: source(*a).replace("__syncthreads();", "", 1))
    assert not (total() == -4095).all()


def test_rows_of_an_odd_length_move_whole_packs_but_at_their_ends(monkeypatch):
    """With a fault planted in the loads of single elements, only those near an end go wrong."""
    op = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = x + 0 * max(x, -1)")
    key, source = Code.key, Code.source
    monkeypatch.setattr(Code, "key", lambda *args: [*key(*args), "no single loads"])
    monkeypatch.setattr(
        Code, "source", lambda *a: source(*a).replace(": gather(p, 1, spot)", ": P{}")
    )
    for length in 2051, 50257:
        missed = op(np.ones((8, length), "e"), backend="cuda-sim") == 0
        assert 0 < missed.sum(-1).max() <= 8 * (2 + length // 4000)
