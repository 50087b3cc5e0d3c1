"""What only PyTorch has, on CUDA tensors, against its own ops in float64 on the CPU."""

import numpy as np
import pytest
from gpu_references import arguments, assert_close, normal, wide

import opgen
from opgen import ops

pytestmark = pytest.mark.gpu

SHAPE = (37, 260)


@pytest.fixture
def library(open_library):
    return open_library("torch")


@pytest.fixture
def torch(library):
    return library.module


def ours(x, weight, bias, layer_norm=ops.layer_norm, gelu=ops.gelu):
    return layer_norm(gelu(x), weight, bias)


def expected_of(torch, inputs, dy):
    """The result of `ours`, and its three gradients."""
    x, weight, bias = leaves = [torch.from_numpy(a).requires_grad_() for a in wide(*inputs)]
    y = torch.layer_norm(torch.nn.functional.gelu(x), weight.shape, weight, bias)
    gradients = torch.autograd.grad(y, leaves, torch.from_numpy(*wide(dy)))
    return [each.detach().numpy() for each in (y, *gradients)]


def check(library, function, shape=SHAPE, dtype="float32"):
    inputs, dy = arguments("layer_norm", shape, dtype), normal(shape, dtype, 9)
    leaves = [library.put(each).requires_grad_() for each in inputs]
    y = function(*leaves)
    y.backward(library.put(dy))
    found = [y, *(each.grad for each in leaves)]
    for each, wanted in zip(found, expected_of(library.module, inputs, dy), strict=True):
        assert_close(library.get(each), wanted, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_autograd(library, dtype):
    for _ in range(2):
        check(library, ours, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autograd_in_half_types(library, dtype):
    """Fused, so that nothing is rounded between the ops."""
    check(library, opgen.fuse(lambda *inputs: ours(*inputs)), (32, 4096), dtype)


def test_second_derivatives_and_forward_mode(library, torch):
    x = library.put(normal((3, 5), "float64")).requires_grad_()
    assert torch.autograd.gradcheck(ops.softmax, [x], check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ops.softmax, [x])


def test_vmap_of_grad_and_a_0d_tensor_on_the_cpu(library, torch):
    host = normal(SHAPE)
    each = torch.func.grad(lambda row: ops.swiglu(torch.tensor(1.0), row * row).sum())
    assert_close(library.get(torch.vmap(each)(library.put(host))), host * (2 / (1 + np.exp(-1))))


def test_masks_follow_manual_seed_and_survive_checkpointing(library, torch):
    from torch.utils.checkpoint import checkpoint

    def block(x):
        return ops.bias_dropout_add(x, 0.0, 0.0, 0.5)

    x = library.put(np.ones(SHAPE, "f")).requires_grad_()
    torch.manual_seed(1)
    first, second = block(x), block(x)
    torch.manual_seed(1)
    again = checkpoint(block, x, use_reentrant=False)
    again.sum().backward()
    assert torch.equal(again, first) and torch.equal(x.grad, first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compile(library, torch, mode):
    """The second mode captures CUDA graphs, from a shape's second call on."""
    operators = opgen.to_torch(ops.layer_norm), opgen.to_torch(ops.gelu)
    torch.compiler.reset()
    block = torch.compile(lambda *a: ours(*a, *operators) + 1 - 1, fullgraph=True, mode=mode)
    for shape in (SHAPE, SHAPE, SHAPE, (5, 260)):
        check(library, block, shape)


def test_backward_follows_a_side_stream(library, torch):
    inputs, host = arguments("layer_norm", SHAPE), normal(SHAPE, seed=9)
    with library.side_stream():
        leaves = [library.put(each).requires_grad_() for each in inputs]
        dy, new = library.put(0 * host), library.put(host)
        torch.autograd.grad(ours(*leaves), leaves, dy)
        y = ours(*leaves)
        library.stall()
        library.assign(dy, new)
        found = list(map(library.get, torch.autograd.grad(y, leaves, dy)))
    for each, wanted in zip(found, expected_of(torch, inputs, host)[1:], strict=True):
        assert_close(each, wanted)


def test_a_graph_captures_forward_and_backward(library, torch):
    inputs, host = arguments("layer_norm", SHAPE), normal(SHAPE, seed=9)
    with library.side_stream():
        leaves = [library.put(each).requires_grad_() for each in (host, *inputs[1:])]
        dy, new = library.put(host), library.put(inputs[0])

        def work():
            y = ours(*leaves)
            return y.detach(), *torch.autograd.grad(y, leaves, dy)

        work()
        found, replay = library.capture(work)
        library.assign(leaves[0], new)
        replay()
        for each, wanted in zip(found, expected_of(torch, inputs, host), strict=True):
            assert_close(library.get(each), wanted)


def test_results_come_from_torchs_allocator_and_go_back(library, torch):
    x = library.put(normal(SHAPE))
    before = torch.cuda.memory_allocated()
    for _ in range(2):
        y = ops.elu(x)
        assert torch.cuda.memory_allocated() >= before + x.nbytes
        del y
        assert torch.cuda.memory_allocated() <= before


def test_offsets_beyond_32_bits(library, torch):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    x = torch.full((2**32 + 9,), -1.0, dtype=torch.bfloat16, device="cuda")
    x[-5:] = 3
    ops.relu(x, out=x)
    assert x[-5:].tolist() == [3] * 5
    assert [each.item() for each in x[:-5].aminmax()] == [0, 0]
    del x
    torch.cuda.empty_cache()


def test_a_second_device(library, torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    host = normal(SHAPE)
    x = library.put(host).to("cuda:1")
    y = ops.relu(x)
    assert (y.device, torch.cuda.current_device()) == (x.device, 0)
    assert_close(library.get(y), np.maximum(host, 0))
    with pytest.raises(ValueError, match="device"):
        ops.swiglu(x, x.to("cuda:0"))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_a_learnt_call_skips_python_and_follows_the_stream(library, torch, dtype, monkeypatch):
    from opgen.bridges.pytorch import checks

    def work():
        y = ops.relu(x)
        (dx,) = torch.autograd.grad(y, x, dy)
        return y.detach(), dx, ops.relu(x.detach(), out=out), ops.dropout(dy, 0.0)[0]

    host = normal(SHAPE, dtype)
    x, dy, new, out = (library.put(each).T for each in (0 * host, host, host, host))
    x.requires_grad_()
    for _ in range(4):
        work()
    torch.cuda.synchronize()
    monkeypatch.setattr(checks, "check_arguments", None)
    with library.side_stream():
        library.stall()
        x.detach().copy_(new)
        version, found = out._version, work()
        assert all(each.equal(new.relu()) for each in found[:3]) and found[3].equal(dy)
        assert found[0].stride() == x.stride() and out._version > version
        assert found[3].resize_(2 * x.numel()).is_cuda


def test_running_out_of_memory_on_a_learnt_call(library, torch):
    x = torch.ones(1 << 26, device="cuda")
    for _ in range(2):
        ops.relu(x)
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            _ = [ops.relu(x) for _ in range(torch.cuda.memory_reserved() // x.nbytes + 1)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert ops.relu(x).equal(x)
