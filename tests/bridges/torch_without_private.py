"""Run by test_torch_private.py: opgen finds no private name, while PyTorch itself keeps them."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import opgen
from opgen import ops
from opgen.bridges.pytorch import private

look_up = private._look_up


def only_public(path):
    if re.search("[.:]_", path):
        raise AttributeError(path)
    return look_up(path)


private._look_up = only_public

torch.manual_seed(0)
x, w, dy = (torch.randn(shape, dtype=torch.float64) for shape in [(3, 8), (8,), (3, 8)])


def ours(x, w):
    return ops.rms_norm(x, w, eps=1e-6)


def theirs(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


def twice_backward(f):
    leaves = [x.clone().requires_grad_(), w.clone().requires_grad_()]
    first = torch.autograd.grad(f(*leaves), leaves, dy, create_graph=True)
    return first, torch.autograd.grad(first[0].square().sum(), leaves)


def forward_mode(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, dy), w)).tangent


for use in (
    lambda f: f(x, w),
    lambda f: f(x.t().contiguous().t(), w),
    twice_backward,
    forward_mode,
    lambda f: torch.func.jvp(f, (x, w), (dy, w)),
    lambda f: torch.func.vjp(f, x, w)[1](dy),
    lambda f: torch.vmap(torch.func.grad(lambda x: f(x, w).sum()))(x),
):
    assert_close(use(ours), use(theirs))
assert private.transforming.__module__.endswith("fallbacks")

out = torch.empty_like(x)
assert ops.gelu(x, out=out) is out
assert_close(out, F.gelu(x))
with pytest.raises(RuntimeError, match="cannot be differentiated"), forward_ad.dual_level():
    ops.gelu(forward_ad.make_dual(x, dy), out=out)

masks = []
for _ in range(2):
    torch.manual_seed(1)
    masks.append(ops.dropout(x, p=0.5)[1])
assert torch.equal(*masks)

with torch.autocast("cpu"):
    assert ops.mse_loss(x.bfloat16(), dy.bfloat16()).dtype == torch.float32

freed = x.clone()
freed.untyped_storage().resize_(0)
with pytest.raises(RuntimeError, match="freed"):
    ops.gelu(freed)

# What has no public route fails by itself, and says why.
negated = torch.complex(x, dy).conj().imag
for refused in (lambda: opgen.fuse(lambda x: x.sin())(x), lambda: ops.gelu(negated)):
    with pytest.raises(RuntimeError, match="needs a private interface"):
        refused()
