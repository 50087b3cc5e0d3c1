"""Fused functions follow the state of PyTorch's modules, optimisers and settings."""

import copy
import gc
import pickle
import weakref

import pytest

import opgen
from opgen import ops, to_torch

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.peers

X = torch.tensor([-1.0, 2.0])


class Config:
    """As Hugging Face's are."""

    attribute_map = {"rate": "gain"}  # noqa: RUF012

    def __init__(self):
        self.gain = 2.0

    def __getattribute__(self, key):
        if key != "attribute_map" and key in super().__getattribute__("attribute_map"):
            key = super().__getattribute__("attribute_map")[key]
        return super().__getattribute__(key)

    def __repr__(self):
        return open(__file__).read()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.calls, self.weight = Config(), 0, nn.Parameter(torch.full((2,), 3.0))
        self.register_buffer("shift", torch.ones(2))

    def forward(self, x: torch.Tensor):
        self.calls += 1
        y = ops.relu(x * self.weight + self.shift) * self.config.rate
        return y if self.training else -y


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(Block(), nn.Identity(), Block())
        self.layers, self.named = nn.ModuleList([Block()]), nn.ModuleDict({"a": Block()})
        self.scales = nn.ParameterList([torch.ones(2)])
        self.table = nn.ParameterDict({"a": torch.ones(2)})

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.named["a"](self.stack[2](self.stack(x))) * self.scales[0] * self.table["a"]


CHANGES = {
    "eval": lambda m: m.stack[0].eval(),
    "config": lambda m: setattr(m.layers[0].config, "gain", 7.0),
    "append": lambda m: m.layers.append(Block()),
    "replace": lambda m: m.named.update({"a": nn.Identity()}),
    "parameter": lambda m: setattr(m.stack[2], "weight", nn.Parameter(torch.ones(2))),
    "listed parameter": lambda m: m.scales.__setitem__(0, torch.full((2,), 9.0)),
    "buffer": lambda m: setattr(m.stack[0], "shift", torch.zeros(1, 2)),
    "data": lambda m: setattr(m.stack[0].weight, "data", torch.ones(3, 2)),
    "in place": lambda m: m.stack[0].shift.add_(4),
    "dtype": lambda m: m.double(),
    "hook": lambda m: m.stack[1].register_forward_hook(lambda _, __, y: y * 5),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "forward": lambda m: setattr(m.stack[1], "forward", lambda x: x * 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_module_keeps_its_trace_until_it_changes(change):
    model = Model()
    fused = opgen.fuse(model, backend="numpy")
    for step in (lambda _: None, CHANGES[change]):
        step(model)
        expected, _ = model(X), fused(X)
        calls = model.stack[0].calls
        torch.testing.assert_close(fused(X), expected)
        assert model.stack[0].calls == calls


def test_a_scheduler_is_followed():
    optimiser = torch.optim.SGD([nn.Parameter(X.clone())], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    fused = opgen.fuse(lambda x: x * scheduler.get_last_lr()[0], backend="numpy")
    for rate in (1.0, 0.5, 0.25):
        torch.testing.assert_close(fused(X), X * rate)
        optimiser.step()
        scheduler.step()


def test_grad_mode_is_followed_on_numpy_arrays():
    fused = opgen.fuse(lambda x: x * (1 + torch.is_grad_enabled()))
    for enabled in (True, True, True, False):
        with torch.set_grad_enabled(enabled):
            assert fused(X.numpy())[1] == 2 * (1 + enabled)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.operator = to_torch(opgen.fuse(self.scale, backend="numpy"))

    def scale(self, x):
        return x * self.weight

    def forward(self, x):
        return self.operator(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_module_has_its_own_operator(duplicate):
    original = Holder()
    original(X)
    other = duplicate(original)
    other.weight.data += 2
    other(X).sum().backward()
    torch.testing.assert_close((original(X), other(X), other.weight.grad), (X, 3 * X, X))
    assert original.weight.grad is None


def test_a_module_that_holds_an_operator_is_watched_and_freed():
    module = Holder()
    assert "every call" not in opgen.show(module, X, target="numpy")
    alive = weakref.ref(module)
    del module
    gc.collect()
    assert alive() is None
