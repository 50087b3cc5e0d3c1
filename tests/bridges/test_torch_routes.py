"""Calls on tensors that the C dispatcher has learnt: they skip Python, and none of its checks."""

import contextlib
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import opgen
from opgen import ops
from opgen.runtime.native import loader

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peers

from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from opgen.bridges.pytorch import checks  # noqa: E402


@pytest.fixture
def learnt(monkeypatch):
    """Repeats a call until it is learnt, and returns its result, for which no check ran."""
    monkeypatch.delenv("OPGEN_BACKEND", raising=False)
    if not loader.extension():
        pytest.skip("needs the C dispatcher")

    def repeat(call):
        for _ in range(4):
            call()
        with monkeypatch.context() as patch:
            patch.setattr(checks, "check_arguments", None)
            return call()

    return repeat


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gradients(function, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, normal(*y.shape, seed=9).to(y.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_float_type_in_both_directions(learnt, dtype):
    x = normal(4, 6).to(dtype).T
    found = learnt(lambda: gradients(ops.relu, x))
    assert_close(found, gradients(torch.relu, x), rtol=0, atol=0)
    assert learnt(lambda: ops.relu(x)).stride() == x.stride()


def test_gradient_ops_fused_functions_and_arrays_beside_tensors(learnt):
    x, dy, w = normal(4, 6), normal(4, 6, seed=9), torch.nn.Parameter(normal(6, seed=1))
    assert_close(learnt(lambda: ops.elu_grad(x, dy)), gradients(functional.elu, x)[1])
    assert_close(learnt(lambda: ops.elu_grad(x, dy.numpy())), gradients(functional.elu, x)[1])
    for plain in (lambda x: x.relu() * w, lambda x: x.relu() * torch.tensor([1.0, 2, 3, 4, 5, 6])):
        fused = opgen.fuse(plain)
        assert_close(learnt(lambda f=fused: gradients(f, x)), gradients(plain, x))
        with torch.no_grad():
            assert_close(learnt(lambda f=fused: f(x)), plain(x))


def test_a_fused_function_follows_the_default_dtype(learnt):
    fused, x = opgen.fuse(lambda x: x / 2), torch.arange(4)
    assert learnt(lambda: fused(x)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert fused(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("size", [8, 100_000])  # the larger has its memory from the pool
def test_results_can_be_resized(learnt, size):
    x = normal(size)
    for y in (ops.relu(x), learnt(lambda: ops.relu(x)), ops.relu(x, backend="numpy")):
        assert y.resize_(3 * size)[:size].equal(x.relu())
        y.fill_(1).untyped_storage().resize_(0)
    assert ops.relu(x).share_memory_().equal(x.relu())


def test_a_large_result_returns_to_the_pool(learnt):
    x = normal(100_000)
    y = learnt(lambda: ops.relu(x))
    opgen.release_memory()
    del y
    assert loader.extension().pooled_bytes() >= x.nbytes


def test_out(learnt):
    x, out = normal(6), torch.empty(6)
    assert learnt(lambda: ops.relu(x, out=out)) is out
    product = out * torch.ones(6, requires_grad=True)
    ops.relu(-x, out=out)
    assert out.equal((-x).relu())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        ops.relu(x, out=torch.empty(6, requires_grad=True))
    with torch.inference_mode():
        made = torch.empty(6)
        learnt(lambda: ops.relu(x, out=made))
    with pytest.raises(RuntimeError, match="inference mode is off"):
        ops.relu(x, out=made)
    lazy = torch._lazy_clone(out)
    assert ops.relu(x, out=lazy).equal(x.relu()) and out.equal((-x).relu())


def test_a_0d_tensor_as_an_attribute(learnt):
    x, alpha = normal(6), torch.tensor(0.5)
    assert_close(learnt(lambda: ops.elu(x, alpha)), functional.elu(x, 0.5))
    assert_close(ops.elu(x, alpha.fill_(2)), functional.elu(x, 2.0))
    with pytest.raises(TypeError, match="has no gradient"):
        ops.elu(x, torch.tensor(0.5, requires_grad=True))
    learnt(lambda: gradients(lambda x: ops.elu(x, 0.5), x))
    y = ops.elu(x.requires_grad_(), alpha)
    alpha.fill_(3)
    y.backward(normal(6, seed=9))
    assert_close(x.grad, gradients(lambda x: functional.elu(x, 2.0), x)[1])


def test_seeds_come_from_torchs_generator(learnt):
    def masks(backend=None):
        torch.manual_seed(5)
        return [gradients(lambda x: ops.dropout(x, backend=backend)[0], x) for _ in range(2)]

    x = normal(64)
    assert_close(learnt(masks), masks("numpy"), rtol=0, atol=0)
    torch.manual_seed(5)
    seed = torch.randint(2**63 - 1, (1,)).item()
    assert ops.dropout(x.numpy(), seed=seed)[0].tolist() == masks()[0][0].tolist()


def test_tensors_whose_memory_does_not_hold_their_values(learnt):
    pair = torch.complex(normal(6), normal(6, seed=1))
    learnt(lambda: ops.relu(pair.imag))
    assert ops.relu(pair.conj().imag).equal((-pair.imag).relu())
    learnt(lambda: ops.relu(torch.ones(6)))
    assert ops.relu(torch._efficientzerotensor(6)).equal(torch.zeros(6))
    assert ops.relu(torch.ones(6, device="meta")).is_meta
    raw = bytearray(1) + np.ones(6, "f").tobytes()
    assert ops.relu(torch.frombuffer(raw, dtype=torch.float32, offset=1)).equal(torch.ones(6))


def test_whatever_watches_a_call_still_sees_it(learnt):
    x, t = normal(6), normal(6, seed=1)
    learnt(lambda: ops.relu(x))
    assert make_fx(lambda a: ops.relu(a))(x)(t).equal(t.relu())
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(ops.relu(forward_ad.make_dual(x, t))).tangent
    assert found.equal(t * (x > 0))
    with pytest.raises(RuntimeError, match=r"jit\.trace"), pytest.warns(Warning):
        torch.jit.trace(lambda a: ops.relu(a), x)
    learnt(lambda: ops.dropout(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(lambda a: a + ops.dropout(x)[0])(t)


def test_autocast_and_grad_mode_choose_the_route(learnt):
    x = normal(6).bfloat16().requires_grad_()
    for _ in range(2):
        for mode, dtype, recorded in [
            (contextlib.nullcontext(), torch.bfloat16, True),
            (torch.autocast("cpu"), torch.float32, True),
            (torch.no_grad(), torch.bfloat16, False),
            (torch.inference_mode(), torch.bfloat16, False),
        ]:
            with mode:
                y = learnt(lambda: ops.mse_loss(x, x.detach()))
            assert (y.dtype, y.requires_grad) == (dtype, recorded)


@pytest.mark.parametrize("width", [8, 512])  # the wider keeps its rows' statistics
def test_a_repeated_backward_with_all_that_autograd_offers(learnt, width):
    def theirs(x, w, b):
        return torch.layer_norm(x, (width,), w, b)

    def twice(f):
        def slope(x, w):
            y = f(x, w, inputs[2].detach().requires_grad_())
            return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]

        return gradients(slope, *inputs[:2])

    def hooked(f):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: -t.detach(), torch.neg):
            return gradients(f, *inputs)

    def recomputed(f):
        return gradients(lambda *a: checkpoint(f, *a, use_reentrant=False), *inputs)

    inputs = [normal(*shape, seed=len(shape)).double() for shape in [(4, width), [width], [width]]]
    learnt(lambda: gradients(ops.layer_norm, *inputs))
    for use in (twice, hooked, recomputed):
        for _ in range(3):
            assert_close(use(ops.layer_norm), use(theirs))


def test_a_number_that_chooses_another_branch(learnt):
    x, target = normal(8, 256), torch.arange(8)

    def both(smoothing):
        return [
            gradients(lambda x, f=f: f(x, target, label_smoothing=smoothing), x)
            for f in (ops.cross_entropy, functional.cross_entropy)
        ]

    for smoothing in (0.0, 0.1):
        assert_close(*both(smoothing))
        assert_close(*learnt(lambda s=smoothing: both(s)))


def test_calls_are_still_learnt_after_a_compilation_has_failed(learnt):
    x = normal(6).requires_grad_()
    with pytest.raises(RuntimeError, match="broadcast"):
        torch.compile(lambda x: x + x[:4], backend="eager", fullgraph=True)(x)
    assert_close(learnt(lambda: ops.sigmoid(x)), x.sigmoid())


def test_a_route_keeps_no_tensor_alive(learnt):
    x = normal(6).requires_grad_()
    alive = [weakref.ref(x), weakref.ref(learnt(lambda x=x: ops.sigmoid(x)))]
    del x
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_the_profiler_and_grad_fn_name_the_op(learnt):
    x = normal(6).requires_grad_()
    for y in (ops.leaky_relu(x), learnt(lambda: ops.leaky_relu(x))):
        assert y.grad_fn.name() == "leaky_reluBackward"
    learnt(lambda: ops.relu(x.detach()))
    with torch.profiler.profile() as profile:
        for _ in range(3):
            ops.relu(x.detach())
            ops.leaky_relu(x).sum().backward()
    counts = {event.key: event.count for event in profile.key_averages()}
    for name in ("opgen::relu", "opgen::leaky_relu", "opgen::leaky_relu_grad", y.grad_fn.name()):
        assert counts[name] == 3


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_kernels_run_on_torchs_threads():
    script = Path(__file__).with_name("torch_threads.py")
    subprocess.run([sys.executable, script], check=True, timeout=300)
