"""The opdef key `autocast`, against PyTorch's own losses."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import opgen
from opgen import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = torch.testing.assert_close
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]

CLASSES = torch.arange(16) % 5


def logits(dtype=torch.float16):
    return torch.randn(16, 5, generator=torch.manual_seed(0)).to(dtype).requires_grad_()


def half():
    return torch.autocast("cpu", torch.float16)


def focal(x, t):
    miss = t * torch.sigmoid(-x) + (1 - t) * torch.sigmoid(x)
    return F.binary_cross_entropy_with_logits(x, t, reduction="none") * miss**2 * (0.75 - 0.5 * t)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize(
    "name",
    [
        *("cross_entropy", "binary_cross_entropy_with_logits", "kl_div"),
        *("mse_loss", "huber_loss", "sigmoid_focal_loss"),
    ],
)
def test_a_scaled_loss_has_pytorchs_gradients(name):
    target = CLASSES if name == "cross_entropy" else logits().detach().flip(0).sigmoid()
    theirs = getattr(F, name, lambda x, t, reduction: focal(x.float(), t.float()).mean())
    found = []
    for function in (getattr(ops, name), theirs):
        x = logits()
        with half():
            loss = function(x, target, reduction="mean")
        torch.amp.GradScaler("cpu").scale(loss).backward()
        found.append((loss, x.grad))
    assert found[0][0].dtype == torch.float32 and found[0][1].isfinite().all()
    close(*found)


def test_the_input_is_saved_as_it_is():
    x, saved = logits(), []
    with half(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t):
        ops.cross_entropy(x, CLASSES)
    assert [each.data_ptr() for each in saved] == [x.data_ptr(), CLASSES.data_ptr()]


def test_what_autocast_leaves_alone():
    x, out = logits().detach(), torch.empty((), dtype=torch.float16)
    keys = {"backend": "numpy"}
    with half():
        assert ops.cross_entropy(x.double(), CLASSES, **keys).dtype == torch.float64
        assert ops.cross_entropy(x.numpy(), CLASSES.numpy(), **keys).dtype == np.float16
        assert ops.cross_entropy(x, CLASSES, out=out, **keys) is out
        assert ops.cross_entropy(x.to("meta"), CLASSES.to("meta")).dtype == torch.float16
        assert ops.relu(x, **keys).dtype == torch.float16
        with torch.autocast("cpu", enabled=False):
            assert ops.cross_entropy(x, CLASSES, **keys).dtype == torch.float16


def test_it_follows_the_device_of_the_tensors():
    with torch._subclasses.FakeTensorMode():
        on_gpu, number = torch.empty(4, dtype=torch.float16, device="cuda"), torch.ones(()).half()
        with half():
            assert ops.mse_loss(on_gpu, number).dtype == torch.float16
        torch.set_autocast_enabled("cuda", True)  # the context manager asks for a GPU
        try:
            assert ops.mse_loss(on_gpu, number).dtype == torch.float32
            assert ops.mse_loss(number, number).dtype == torch.float16
        finally:
            torch.set_autocast_enabled("cuda", False)


def checkpointed(reentrant):
    def run(loss, x):
        y = torch.utils.checkpoint.checkpoint(loss, x, CLASSES, use_reentrant=reentrant)
        return y, lambda: (y * 65536).backward() or x.grad

    return run


def pulled(loss, x):
    y, pull = torch.func.vjp(lambda x: loss(x, CLASSES), x)
    return y, lambda: pull(torch.tensor(65536.0))[0]


def pushed(loss, x):
    y, tangent = torch.func.jvp(lambda x: loss(x, CLASSES), (x,), (x * 64,))
    return y, lambda: tangent


def mapped(loss, x):
    y = torch.vmap(loss, (0, None))(torch.stack([x, -x]), CLASSES)
    return y, lambda: torch.autograd.grad(y[0] * 65536, x)[0]


@pytest.mark.parametrize("run", [checkpointed(True), checkpointed(False), pulled, pushed, mapped])
def test_under_transforms_with_the_backward_outside(run):
    found = []
    for loss in (ops.cross_entropy, lambda x, t: F.cross_entropy(x.float(), t)):
        with half():
            y, finish = run(loss, logits())
        found.append((y, finish()))
    close(*found)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_code_follows_the_state(compiler):
    torch.compiler.reset()
    operator = opgen.to_torch(ops.cross_entropy)
    outside = torch.compile(lambda x: operator(x, CLASSES), fullgraph=True, backend=compiler)
    inside = torch.compile(half()(lambda x: operator(x, CLASSES)), fullgraph=True, backend=compiler)
    x = logits()
    expected = F.cross_entropy(x.float(), CLASSES)
    (gradient,) = torch.autograd.grad(expected * 65536, x)
    assert outside(x).dtype == torch.float16
    for function in (half()(outside), inside):
        loss = function(x)
        close((loss, *torch.autograd.grad(loss * 65536, x)), (expected, gradient))


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("forward: 'y = mse_loss(x, 0, \"sum\") ** 2'", lambda x: (x * x).sum() ** 2),
        ("saves: [y], forward: y = x * x, backward: dx = 2 * dy * sqrt(y)", torch.square),
    ],
)
def test_a_users_op_rounds_nothing_to_half(text, plain):
    op = opgen.loads(f"{{inputs: x, outputs: y, autocast: float32, {text}}}")
    x = torch.tensor([300.0, 1.001], dtype=torch.float16, requires_grad=True)
    with half():
        found = op(x, backend="numpy")
    expected = plain(x.float())
    close(found, expected)
    close(*(torch.autograd.grad(each.sum() * 1e-4, x) for each in (found, expected)))


@pytest.mark.parametrize(
    ("package", "dtype"), [("format_2", torch.float16), ("format_3", torch.float32)]
)
def test_a_released_package_keeps_its_type_under_autocast(package, dtype, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "build" / "data")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    x = logits()[:, :4]
    a, b = x.float().chunk(2, -1)
    with half():
        y = importlib.import_module(package).gated(x, p=0.0)
    close(y, ((a - a.mean(-1, keepdim=True)) * b).to(dtype))
