"""The real tensors that traced PyTorch code closes over, changes or makes."""

import numpy as np
import pytest
from torch_support import assert_same, fuse, marks, randn, torch

import opgen

pytestmark = marks


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x * w / max(w.max(), 1e-6),
        lambda x, w: x * w * w.sum().item(),
        lambda x, w: x * w if w[0] > 0 else x,
        lambda x, w: x * torch.arange(9)[(n := w[0].long()) : n + 3] + x[: n + 1].sum() + w,
        lambda x, w: x.clamp(-1, w[0].detach()) * (w.detach() * np.ones(3, "f")).max() + w,
        lambda x, w: x * w * len(w[w > 0]),
        lambda x, w: x * w.exp().cumsum(0) * w.exp(),
        lambda x, w: x * w[: x.shape[0]].flip(0) * float(w.detach().numpy()[1]),
    ],
)
def test_what_python_reads_of_a_closed_over_tensor_is_followed(use):
    w = torch.zeros(3, requires_grad=True)

    def f(x):
        return use(x, w)

    fused = fuse(f)
    for _ in range(3):
        assert_same(fused, f, randn(3), parameters=[w])
        w.data += 1


def test_a_closed_over_tensor_that_the_function_changes():
    def step(x, count):
        before = x * count
        count.data.add_(1)
        return before + count * 10

    plain, traced = torch.zeros(2), torch.zeros(2)
    fused, x = fuse(lambda x: step(x, traced)), torch.ones(2)
    for _ in range(3):
        torch.testing.assert_close(fused(x), step(x, plain))


def test_a_method_added_to_tensors_is_followed(monkeypatch):
    fused = fuse(lambda x: x.scaled())
    for scale in (2.0, 5.5):
        monkeypatch.setattr(torch.Tensor, "scaled", lambda x, s=scale: x * s, raising=False)
        assert fused(torch.ones(1)) == scale


def test_a_frozen_function_still_draws_anew():
    fused = opgen.fuse(lambda x: x + torch.rand(9), backend="numpy", frozen=True)
    assert not torch.equal(fused(torch.zeros(9)), fused(torch.zeros(9)))
