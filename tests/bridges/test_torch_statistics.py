"""Under autograd, the backward reads the forward's row statistics. PyTorch is the reference."""

import pytest

import opgen
from opgen import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = torch.testing.assert_close
pytestmark = pytest.mark.peers

SHAPE = 16, 100
TARGET = torch.arange(16) * 6


def deviations(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / centred.abs().mean(-1, keepdim=True)


def layer_norm(x):
    """Written out: the third derivative of F.layer_norm differs from this formula's."""
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()


# Ours, PyTorch's, and the number of statistics.
PAIRS = {
    "softmax": (ops.softmax, lambda x: x.softmax(-1), 2),
    "log_softmax": (lambda x: ops.log_softmax(x, 0), lambda x: x.log_softmax(0), 2),
    "layer_norm": (ops.layer_norm, layer_norm, 3),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, TARGET, label_smoothing=0.1),
        lambda x: F.cross_entropy(x, TARGET, label_smoothing=0.1),
        3,
    ),
    "fused": (opgen.fuse(deviations), deviations, 2),
}
each_pair = pytest.mark.parametrize(("ours", "theirs", "count"), PAIRS.values(), ids=list(PAIRS))


def randn(shape=SHAPE, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def gradient(y, x, **options):
    return torch.autograd.grad(y, x, randn(y.shape, 1).to(y.dtype), **options)[0]


def statistics_saved_by(f, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = f(x)
    return y, [each for each in saved if each.data_ptr() not in (x.data_ptr(), TARGET.data_ptr())]


@each_pair
def test_a_few_small_tensors_are_saved_in_float32(ours, theirs, count):
    x = (randn() + 50).bfloat16().requires_grad_()
    wide = x.detach().double().requires_grad_()
    for _ in range(2):  # a repeated call goes another way
        y, saved = statistics_saved_by(ours, x)
        assert [each.dtype for each in saved] == [torch.float32] * count
        assert sum(each.numel() for each in saved) <= x.numel() / 8
        dy = randn(y.shape, 1).bfloat16()
        (exact,) = torch.autograd.grad(theirs(wide), wide, dy.double())
        close(torch.autograd.grad(y, x, dy)[0].double(), exact, rtol=2**-8, atol=1e-6)


@each_pair
def test_derivatives_of_the_gradient(ours, theirs, count, monkeypatch):
    """To these, a statistic is no constant."""
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")

    def derivatives(f):
        x = randn().requires_grad_()
        y = f(x)
        found = [y]
        for _ in range(3):
            found.append(gradient(found[-1], x, create_graph=True))
        batch = randn((3, *y.shape), 2)
        found += torch.autograd.grad(y, x, batch, is_grads_batched=True)
        return [*found, *torch.vmap(lambda dy: torch.autograd.grad(f(x), x, dy))(batch)]

    close(derivatives(ours), derivatives(theirs))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_over_the_backward(monkeypatch):
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        x = forward_ad.make_dual(randn().requires_grad_(), randn(seed=2))
        y = ops.log_softmax(x)
        assert len(y.grad_fn.saved_tensors) == 3
        found = forward_ad.unpack_dual(y).tangent, forward_ad.unpack_dual(gradient(y, x)).tangent
    theirs = torch.func.grad_and_value(lambda x: (x.log_softmax(-1) * randn(seed=1)).sum())
    pushed = torch.func.jvp(
        lambda x: (x.log_softmax(-1), theirs(x)[0]), (randn(),), (randn(seed=2),)
    )
    close(found, pushed[1])


def test_a_pullback_on_tensors_can_be_differentiated(monkeypatch):
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    x = randn().requires_grad_()
    y, pull = opgen.vjp(ops.softmax, x)
    expected = gradient(x.softmax(-1), x, create_graph=True)
    found = y + pull(randn(seed=1))[0]
    close(gradient(found, x), gradient(x.softmax(-1) + expected, x))


def test_attributes_that_choose_a_branch_choose_the_statistics_too():
    op = opgen.loads(
        "inputs: [x]\noutputs: [y]\nattrs: {p: {type: float}}\n"
        "forward: y = x / sum(x**2, -1) if p > 1 else x / sum(exp(x), 0)"
    )
    x = randn().requires_grad_()
    for p in 2.0, 2.0, 0.5, 0.5, 3.0:
        expected = x / ((x**2).sum(-1, keepdim=True) if p > 1 else x.exp().sum(0))
        close(gradient(op(x, p), x), gradient(expected, x))


def test_checkpointing_computes_them_again():
    x = randn().requires_grad_()
    y = torch.utils.checkpoint.checkpoint(lambda x: ops.softmax(x * 2), x, use_reentrant=False)
    close(gradient(y, x), gradient((x * 2).softmax(-1), x))


def test_a_maximum_is_found_again_in_inputs_that_a_hook_has_rounded():
    x = randn().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.float, torch.Tensor.double):
        y = opgen.fuse(lambda x: x.amax(-1))(x)
    close(gradient(y, x), gradient(x.amax(-1), x))


def rounding(large_only):
    def pack(t):
        rounds = t.is_floating_point() and (t.shape == SHAPE or not large_only)
        return t.bfloat16() if rounds else t

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda t: t.double() if t.is_floating_point() else t
    )


@each_pair
@pytest.mark.parametrize("large_only", [True, False])
def test_a_hook_that_rounds_gives_the_gradient_at_the_rounded_input(
    ours, theirs, count, large_only
):
    x = (randn() * 3 + 50).requires_grad_()
    rounded = x.detach().bfloat16().double().requires_grad_()
    for _ in range(3):  # a repeated call goes another way
        with rounding(large_only):
            y = ours(x)
        close(gradient(y, x), gradient(theirs(rounded), rounded))


def test_a_rounding_hook_with_two_results_and_an_input_that_only_a_statistic_reads(monkeypatch):
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    op = opgen.loads(
        "inputs: [x, z]\noutputs: [y, w]\nforward: |\n  y = x * x / sum(z > 0, -1)\n  w = x * 2"
    )
    x, z = randn().requires_grad_(), randn(seed=3)
    for _ in range(3):
        with rounding(True):
            y, _ = op(x, z)
        expected = randn(seed=1) * 2 * x.bfloat16().double() / (z > 0).sum(-1, keepdim=True)
        close(gradient(y, x), expected)


def test_they_are_still_read_under_a_hook_that_changes_nothing():
    x = randn().requires_grad_()
    for _ in range(3):
        y, (_, total) = statistics_saved_by(ops.log_softmax, x)
        total.data.mul_(2)
        dy = randn(seed=1)
        close(gradient(y, x), dy - x.softmax(-1) / 2 * dy.sum(-1, keepdim=True))


def test_compiled_code_stays_finite_on_rounded_inputs():
    x = (randn() * 1e6).requires_grad_()
    compiled = torch.compile(ops.softmax, backend="aot_eager", fullgraph=True)
    with rounding(True):
        y = compiled(x)
    assert gradient(y, x).isfinite().all()


def test_vjp_is_a_plain_graph_break(monkeypatch, recwarn):
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    f = opgen.fuse(ops.softmax)
    compiled = torch.compile(lambda x, dy: opgen.vjp(f, x * 2)[1](dy), backend="eager")
    x = (randn() * 2).requires_grad_()
    close(compiled(randn(), randn(seed=1)), (gradient(x.softmax(-1), x),))
    assert not [each for each in recwarn if "Dynamo" in str(each.message)]
