"""What the tests of traced PyTorch code share."""

import pytest

import opgen

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
marks = [pytest.mark.peers, pytest.mark.filterwarnings("error::opgen.TraceWarning")]
leaves = torch.utils._pytree.tree_leaves


def randn(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_(dtype.is_floating_point)


def fuse(f):
    return opgen.fuse(f, backend="numpy")


def assert_same(fused, f, *args, parameters=(), **tolerances):
    torch.manual_seed(3)
    expected = f(*args)
    torch.manual_seed(3)
    found = fused(*args)
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
    inputs = [each for each in (*leaves(args), *parameters) if getattr(each, "requires_grad", 0)]
    pairs = [pair for pair in zip(leaves(found), leaves(expected)) if pair[1].requires_grad]
    if pairs:
        weights = [randn(*each.shape, dtype=each.dtype, seed=5).detach() for each, _ in pairs]
        gradients = [
            torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
            for outputs in zip(*pairs)
        ]
        torch.testing.assert_close(*gradients, equal_nan=True, **tolerances)


def rotate(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


class Norm(nn.Module):
    """An RMS norm as language models write it. Some store the weight less one."""

    def __init__(self, offset):
        super().__init__()
        self.weight, self.offset = nn.Parameter(randn(16).detach()), offset

    def forward(self, h):
        given, h = h.dtype, h.to(torch.float32)
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (
            (h * (1.0 + self.weight.float())).to(given)
            if self.offset
            else self.weight * h.to(given)
        )
