"""Where traced PyTorch code raises or warns, it does so at the user's line."""

import warnings

import pytest
from torch_support import F, fuse, marks, randn, torch

import opgen
from opgen import ops

pytestmark = marks


def test_an_error_that_the_function_raises_is_its_own():
    def f(x):
        if x.dtype == torch.float32:
            raise TypeError("no float32")
        return x

    with pytest.raises(TypeError, match="no float32"):
        fuse(f)(randn(3))


def test_a_shape_in_the_weights_place_warns():
    for f in (lambda x: ops.layer_norm(x, (8,)), lambda x: ops.rms_norm(x, x.shape[-1:])):
        with pytest.warns(UserWarning, match="not as a shape"):
            fuse(f)(randn(2, 8))


WEIGHT = torch.ones(4, 4)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x @ WEIGHT,
        lambda x: WEIGHT @ x,
        lambda x: F.linear(x, WEIGHT),
        lambda x: x.sort().values,
        lambda x: x.repeat(9, 1).topk(33, 0),
        lambda x: x.repeat_interleave(x[0].long(), 0),
        lambda x: x.scatter_reduce(0, x.long(), x, "amax"),
        lambda x: F.embedding(x.long(), x, sparse=True),
        lambda x: x[x > 0],
        lambda x: x * x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.to("meta"),
        lambda x: x * x.data_ptr(),
        lambda x: x.view(torch.int16),
        lambda x: torch.exp(x, out=WEIGHT),
        lambda x: torch.normal(x, 1),
        lambda x: setattr(x * 2, "requires_grad", False),
    ],
)
def test_the_rest_is_refused_at_its_line(f):
    with pytest.raises(TypeError, match=rf"test_torch_limits\.py:{f.__code__.co_firstlineno}: "):
        fuse(f)(randn(4, 4))


def forgiving(x):
    try:
        return x.sort().values
    except TypeError:
        return x


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, dy: dy)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x.sub_(1), "does not reach the caller's"),
        (lambda x: (x.__setitem__(0, 1), x), "does not reach the caller's"),
        (lambda x: x.float().data.mul_(2), "does not reach the caller's"),
        (lambda x: WEIGHT.add_(x), "does not reach the caller's"),
        (lambda x: ((y := x * 2)[:2].zero_(), y)[1], "another view"),
        (lambda x: x * x.t().is_contiguous(), "no layout"),
        (lambda x: ((m := torch.zeros(4)).detach().add_(x[0]), m)[1], "another view"),
        (forgiving, "caught an error"),
        (lambda x: Straight.apply(x), "own backward"),
        (lambda x: x.sort() if isinstance(x, torch.Tensor) else x, "another branch"),
    ],
)
def test_one_warning_where_the_result_may_differ(f, message):
    fused = fuse(f)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        fused(randn(4, 4)), fused(randn(4, 4)), fused(randn(4, 4).double().float())
    (warning,) = given
    assert (warning.category, warning.filename) == (opgen.TraceWarning, __file__)
    assert message in str(warning.message)
