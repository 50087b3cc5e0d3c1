"""PyTorch code that indexes, reshapes, scans and ranks: values, dtypes and gradients."""

import pytest
from torch_support import F, assert_same, fuse, marks, nn, randn, rotate, torch

import opgen

pytestmark = marks

NAN, INF = float("nan"), float("inf")


def arguments(*shape, dtype=torch.float32):
    """A tensor, and positions that fit each of its axes."""
    generator = torch.Generator().manual_seed(sum(shape))
    x = randn(*shape).detach() * (1 if dtype.is_floating_point else 40)
    x = x.to(dtype).requires_grad_(dtype.is_floating_point)
    return x, torch.randint(min(shape), (2, 3), generator=generator)


def assigned(x, i):
    y = x.clone()
    y[0], y[1:, ::2, -1] = x[1], 1
    y[..., :2] += x[..., 2:4]
    y[[2, 0], :, [1, -1]] = x[:2, :, 0]
    y[y > 1] = 0
    y[i[0, :1]] *= 2
    return y


def filled(x, i):
    total, count = torch.zeros(x.shape, dtype=x.dtype), torch.zeros_like(x)
    total.index_add_(0, i[0], x[:3])
    total[1, 1] = x[0, 0]
    count.scatter_add_(2, i[None], x[:1, :2, :3]).index_put_((i,), x[0], accumulate=True)
    return total, count


def distinct(x, i):
    return (torch.arange(3) + i[0, 0]) % 3


CODE = {
    "ints and slices": lambda x, i: (
        x[1, -2],
        x[:, 1::3, None, -9:4],
        x[2:1],
        x[..., x.size(2) - 1],
    ),
    "tensors": lambda x, i: (x[i], x[:, -1 - i], x[1, :, i], x[i[0, 0], :, i.int()], x[[2, -1]]),
    "several tensors": lambda x, i: (x[i, i[0]], x[i[0], :, i], x[torch.arange(3), None, i]),
    "select": lambda x, i: (x.select(1, -1), x.narrow(-1, -3, 2), x.index_select(1, i[0])),
    "gather": lambda x, i: (x.gather(2, i[None]), x.gather(0, x.argmax(0, True)), x.take(i - 3)),
    "take_along_dim": lambda x, i: (x.take_along_dim(i[:1, None], 2), x.take_along_dim(i)),
    "scatter": lambda x, i: (
        x.scatter(1, x.argmax(1, True), x[:, :1] * 2),
        x.scatter(2, i[None], 3),
        x.scatter_add(0, i[None], x[:1, :2, :3]),
        x.scatter_reduce(1, i[None], x[:1, :2, :3], "sum", include_self=False),
        x.scatter_reduce(1, i[None], x[:1, :2, :3], "mean"),
    ),
    "slices sent": lambda x, i: (
        x.index_add(1, i[0], x[:, :3], alpha=2),
        x.index_copy(2, distinct(x, i), x[..., 1:4]),
        x.index_fill(1, i[0] - 1, 5),
        x.index_put((distinct(x, i),), x[0]),
        x.index_put((i, i[0]), x[0, 0], accumulate=True),
    ),
    "assignments": assigned,
    "accumulators": filled,
    "totals": lambda x, i: (x.cumsum(1), x.cumprod(-1), (x > 0).cumsum(0), x[0, 0, 0].cumsum(0)),
    "extremes": lambda x, i: (*x.round().cummax(-1), *x.round().cummin(1), *(x > 0).cummin(0)),
    "moves": lambda x, i: (x.roll(5), x.roll((1, -9), (0, 2)), x.flip(0, -1), x[0].fliplr()),
    "diff": lambda x, i: (x.diff(), torch.diff(x, 2, 0, x[:1], x), (x > 0).diff(dim=1)),
    "pad": lambda x, i: [
        F.pad(x, amounts, mode)
        for mode in ("constant", "reflect", "replicate", "circular")
        for amounts in [(2, 1), (-1, 2, 1, 0)]
    ],
    "reshapes": lambda x, i: (
        x.view(-1),
        x.transpose(0, 2).reshape(x.size(0), -1),
        x.view(*x.shape[:2], 2, -1),
        x.reshape(shape=(-1, 3 if x.size(0) == 3 else 5)),
        x.view(-1, 2),
        x.flatten(1),
        x.unflatten(2, (-1, 2)),
        x.flatten().view_as(x),
    ),
    "repeats": lambda x, i: (
        x.repeat_interleave(3, 1),
        x.repeat_interleave(2),
        x.repeat(2, 1, 1, 3),
    ),
    "one_hot": lambda x, i: F.one_hot(i, 9),
}
OF_FLOATS = {
    "embedding": lambda x, i: (
        F.embedding(i, x[:, 0]),
        F.embedding(i, x[0], padding_idx=1, scale_grad_by_freq=True),
    ),
    "logcumsumexp": lambda x, i: (x.logcumsumexp(1), (x.double() * 900).logcumsumexp(-1)),
    "topk": lambda x, i: (*x.topk(3), *x.topk(2, 0, largest=False), *x.topk(0, 1)),
    "losses": lambda x, i: (
        F.nll_loss(x[0, :3].log_softmax(1), i[1], x[1, 1].abs().detach(), ignore_index=0),
        F.cross_entropy(x[:2, :, :3], i, reduction="none"),
    ),
    "group_norm": lambda x, i: F.group_norm(x.mT, 2, x[0, 0], x[1, 1]),
    "decomposed": lambda x, i: (
        F.pixel_shuffle(x[None, 0, :4, :, None], 2),
        F.interpolate(x, scale_factor=2),
        *x.tensor_split(3, -1),
        x.rot90(),
    ),
}
BY_NAME = CODE | OF_FLOATS


@pytest.mark.parametrize("name", BY_NAME)
def test_code_keeps_its_meaning_for_other_sizes_and_types(name):
    f, fused = BY_NAME[name], fuse(BY_NAME[name])
    for shape in [(3, 4, 6), (4, 5, 4)]:
        assert_same(fused, f, *arguments(*shape), rtol=1e-4, atol=1e-4)
    if name in CODE:
        assert_same(fused, f, *arguments(3, 4, 6, dtype=torch.int8))


def test_an_index_may_cover_less_in_a_later_call():
    def f(x, i):
        return x.gather(2, i), x.scatter(2, i, 3)

    fused, (x, i) = fuse(f), arguments(3, 4, 6)
    for index in (x.argsort(2)[..., :3], i[None], i[None, :1]):
        assert_same(fused, f, x, index)


def test_second_order_where_the_index_covers_a_corner():
    x, i = arguments(3, 4, 6, dtype=torch.float64)

    def loss(x, i):
        return x.scatter(2, i, 3).sin().sum() + x.gather(2, i).exp().sum()

    product = fuse(opgen.grad(lambda x, i: opgen.grad(loss)(x, i) * x.detach()))
    for index in (i[None], x.argmax(2, True)):
        expected = torch.autograd.functional.vhp(lambda x, i=index: loss(x, i), x, x)[1]
        torch.testing.assert_close(product(x, index), expected)


def test_the_smallest_have_nan_after_inf():
    def f(x):
        return x.topk(4, largest=False), x.topk(2), x.cummax(-1), x.cummin(-1)

    x = torch.tensor([[NAN, INF, 1, -INF], [2, 0, NAN, INF]])
    assert_same(fuse(f), f, x)


def test_one_trace_serves_every_size():
    traces, table = [], nn.Embedding(9, 8)

    def f(ids, scale):
        traces.append(1)
        batch, time = ids.shape
        heads = rotate(table(ids).view(batch, time, 2, -1)).cumsum(1)
        top = F.pad(heads.flatten(2), (1, 0)).roll(1, 1).topk(2).indices
        return heads.reshape(batch * time, 8) * scale, heads[..., 0, :].gather(-1, top % 4)

    fused = fuse(f)
    for shape in [(2, 3), (1, 1), (4, 2)]:
        ids = torch.arange(shape[0] * shape[1]).view(shape) % 9
        assert_same(fused, f, ids, 0.5, parameters=[table.weight])
    assert len(traces) == 1 + 3


def test_a_tensor_that_is_closed_over_may_be_indexed():
    table = randn(9, 4)

    def f(x, i):
        return table[i] + table[: x.shape[0]].sum(0) + table[1:, 0].flip(0)[i, None]

    fused = fuse(f)
    for shape in [(3, 4, 6), (4, 5, 4)]:
        assert_same(
            lambda *given: fused(*given),
            f,
            arguments(*shape)[0].detach(),
            arguments(*shape)[1],
            parameters=[table],
        )


def test_a_position_out_of_range_finds_nothing_and_changes_nothing():
    def f(x, i):
        return x.gather(0, i), x.long().index_select(0, i), x.index_add(0, i, x), F.one_hot(i, 2)

    found = fuse(f)(torch.tensor([1.0, 2, 3]), torch.tensor([-1, 3, 1]))
    expected = [NAN, NAN, 2], [0, 0, 2], [1.0, 5, 3], [[0, 0], [0, 0], [0, 1]]
    torch.testing.assert_close(found, tuple(map(torch.tensor, expected)), equal_nan=True)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x, i: x.select(0, 3), IndexError),
        (lambda x, i: x.narrow(0, 1, 3), RuntimeError),
        (lambda x, i: x.topk(4, 0), RuntimeError),
        (lambda x, i: x.gather(1, i[:1].expand(4, 3)), RuntimeError),
        (lambda x, i: F.pad(x.T, (3, 0), "reflect"), RuntimeError),
        (lambda x, i: x.view(4, 40), (RuntimeError, ValueError)),
    ],
)
def test_sizes_are_checked_in_every_call(f, error):
    fused, (x, i) = fuse(f), arguments(4, 40)
    with pytest.raises(error):
        fused(x[:3], i)
    assert_same(fused, f, x, i)
    with pytest.raises(error):
        fused(x[:3], i)


def test_halves_and_losses_stay_one_launch():
    x, i = arguments(2, 64)
    for f in (
        lambda x, i: x * x + rotate(x),
        lambda x, i: F.cross_entropy(x, i[:, 0], reduction="none"),
    ):
        for each in (f, opgen.grad(f)):
            assert ": 1 launch\n" in opgen.show(each, x, i, target="cpu")
