"""PyTorch code means under `fuse` what it means without it: values, dtypes and gradients."""

import numpy as np
import pytest
from torch_support import F, Norm, assert_same, fuse, marks, nn, randn, rotate, torch

import opgen
from opgen import ops

pytestmark = marks


def without_gradient(x, w):
    with torch.no_grad():
        scale = ops.sigmoid(x).abs().amax(-1, keepdim=True)
    return x / scale * w


def updated(x, w):
    y = x * 2
    same = y
    y += w
    y.mul_(x).clamp_(min=-1).masked_fill_(x > 1, 0)
    with torch.no_grad():
        y.add_(x)
    return F.relu(same, inplace=True)


def accumulated(x, w):
    total = torch.zeros(x.shape)
    total.add_(x)
    total += w
    return total.exp()


CODE = {
    "var is unbiased": lambda x, w: (x.var(-1), x.std(dim=0), x.var(axis=1), x.var(unbiased=False)),
    "transpose swaps": lambda x, w: (x.transpose(0, 1), x.permute(2, 0, 1), x.mT, w.t()),
    "max gives positions": lambda x, w: x.max(-1),
    "ties": lambda x, w: (
        x.round().min(1, keepdim=True).values,
        x.round().amax(1),
        x.round().max(),
    ),
    "positions": lambda x, w: (x.round().argmax(), x.round().argmin(0), torch.max(x, w)),
    "squeeze spares": lambda x, w: (x.squeeze(0), x[:1].squeeze(), x.unsqueeze(-2).squeeze(2)),
    "sums": lambda x, w: (x.sum(dim=(0, 2), keepdim=True), x.mean(), (x > 0).sum(1), x.sum(())),
    "truths": lambda x, w: (
        (x > 1).any(-1),
        (x > -1).all(),
        (x > 0) ^ (w > 0),
        ~(x < 0) | (w == 0),
    ),
    "norms": lambda x, w: (
        x.norm(dim=-1),
        F.normalize(x * 0),
        x.norm(p=1),
        F.cosine_similarity(x, x * w),
    ),
    "softmax": lambda x, w: (x.softmax(-1), F.log_softmax(x + 1e4, dim=1), x.logsumexp(0)),
    "masks": lambda x, w: x.masked_fill(w < 0, float("-inf")).softmax(-1, dtype=torch.float64),
    "layer norms": lambda x, w: (
        F.layer_norm(x, x.shape[-1:], w, w),
        F.rms_norm(x, (4, 6), eps=0.1),
    ),
    "conversions": lambda x, w: (
        x.double(),
        x.to(torch.int32),
        w.detach().half().type_as(x),
        x.bool().float(),
    ),
    "promotion": lambda x, w: (x.long() / 2, x.int() * 2, x.int() + 0.5, x * w.sum().double()),
    "narrow ints wrap": lambda x, w: ((x * 90).abs().byte() * 3 > 99, (x * 9).int() ** 5 % 7),
    "division": lambda x, w: (
        x % w,
        x.fmod(0.7),
        torch.div((x * 9).long(), 2, rounding_mode="trunc"),
    ),
    "chunks": lambda x, w: (*x.chunk(2, -1), *x.chunk(4, -1), *x.split(4, -1), *x.split([1, 3], 1)),
    "slices": lambda x, w: (rotate(x), x[:, 1:] - x[:, :-1], x[..., 1::2], x[1], x[..., -1, :5]),
    "joins": lambda x, w: (torch.stack(x.unbind(1), 2), torch.cat([x, x * w], 1), *x),
    "padding": lambda x, w: (F.pad(x, (2, 1, 1, -1), value=3), w.repeat_interleave(2, -1)),
    "steps in half": lambda x, w: [
        (x.detach().bfloat16() * 77).round().float(),
        x.half() * 9 // 2 > 3,
    ],
    "repeats": lambda x, w: (
        x.repeat(2, 1, 1, 3),
        w[None].tile(5, 2),
        x.roll((1, -2), (0, 2)),
        w.roll(7),
    ),
    "other norms": lambda x, w: (
        F.instance_norm(x),
        F.group_norm(x, 1, w[:4]),
        F.group_norm(x, 4, w[2:]),
    ),
    "one_hot": lambda x, w: F.one_hot(x.argmax(-1), 6) * w * x.new_tensor(2.5),
    "dropout in place": lambda x, w: (
        F.dropout(x * w, inplace=True) + F.dropout(x, 0.5, False, True)
    ),
    "pairs": lambda x, w: torch.stack((-x[..., 1::2], x.view(3, 4, 3, 2)[..., 0]), -1).flatten(-2),
    "shapes": lambda x, w: (
        w.view(1, -1, 1),
        w.expand(x.size(0), -1),
        w.expand_as(x),
        torch.outer(w, w),
    ),
    "sizes": lambda x, w: (
        x * x.size(-1) ** -0.5 + x.numel() / len(x) + x.dim() + x.shape[1:].numel()
    ),
    "factories": lambda x, w: (
        x * torch.arange(x.shape[-1]) + x.new_ones(4, 1) + torch.full_like(x, 2)
    ),
    "triangle": lambda x, w: x.tril() + torch.ones(4, 6).triu(1) * torch.tensor(0.5),
    "choices": lambda x, w: (torch.where(x > 0, x, 0.5), x.clamp(max=w), torch.lerp(x, w, 0.3)),
    "detach": lambda x, w: x + (x.round() - x).detach() * w.data,
    "no_grad": without_gradient,
    "updates in place": updated,
    "a real accumulator": accumulated,
    "losses": lambda x, w: (
        F.cross_entropy(x.sum(0), x.argmax(-1)[0], label_smoothing=0.1, ignore_index=2),
        F.binary_cross_entropy(x.clamp(0, 1), x.sigmoid().detach(), w.abs().detach()),
        F.mse_loss(x, x * w),
    ),
    "draws": lambda x, w: F.dropout(x, 0.3) + torch.randn_like(x) * torch.rand(6) + F.dropout1d(x),
    "ops among them": lambda x, w: ops.rms_norm(x.float(), w).var(-1),
    "NumPy scalars": lambda x, w: (
        np.sqrt(2 / np.pi) * x + np.float32(2) - (np.float64(0) < x).int()
    ),
    "type tests": lambda x, w: (
        x
        * (isinstance(x + 1, torch.Tensor) + 2 * torch.is_tensor(w) + 4 * isinstance(x, np.ndarray))
        * (
            1
            + isinstance(x.shape, torch.Size)
            + 2 * isinstance(x.size(0), int)
            + 4 * hasattr(x, "astype")
        )
        * (
            1
            + (x.dtype == torch.float32)
            + 2 * (x.device.type == "cpu")
            + 4 * (x * 2).requires_grad
        )
    ),
}


@pytest.mark.parametrize("f", CODE.values(), ids=CODE)
def test_code_keeps_its_meaning(f):
    assert_same(fuse(f), f, randn(3, 4, 6), randn(6), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["slices", "pairs", "padding", "shapes", "ties"])
def test_views_on_the_compiled_back_ends(name, backend):
    f = CODE[name]
    assert_same(opgen.fuse(f, backend=backend), f, randn(3, 4, 6), randn(6))


@pytest.mark.parametrize("name", ["slices", "chunks", "sizes", "factories", "triangle", "sums"])
def test_other_sizes_are_never_served_by_the_first_trace(name):
    f = {"triangle": lambda x, w: x.tril()}.get(name, CODE[name])
    fused = fuse(f)
    for batch, width in [(3, 6), (2, 6), (3, 10), (3, 6)]:
        assert_same(fused, f, randn(batch, 4, width), randn(width))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[:3],
        lambda x: x.squeeze(0),
        lambda x: F.kl_div(x, x.abs(), reduction="batchmean"),
        lambda x: torch.ones(x.shape[0], 1) * x.sum(0),
    ],
)
def test_a_size_that_only_pytorch_reads_is_followed(f):
    fused = fuse(f)
    for rows in (2, 5, 1, 2):
        assert_same(fused, f, randn(rows, 4))


MODULES = [
    *(nn.ReLU(), nn.ReLU6(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.ELU(0.3)),
    *(nn.Hardtanh(), nn.Hardswish(), nn.Hardsigmoid(), nn.Softshrink(), nn.LeakyReLU(0.2)),
    *(nn.Softplus(2), nn.LogSigmoid(), nn.PReLU(), nn.GLU(), nn.Softmax(-1), nn.LayerNorm(12)),
    nn.Sequential(nn.Softsign(), nn.ReLU(inplace=True), nn.Dropout().eval(), nn.RMSNorm(12)),
    nn.BatchNorm1d(12).eval(),
]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: type(module).__name__)
def test_modules_at_their_kinks(module):
    x = torch.tensor([[0, 0.5, -0.5, 1, -1, 3, -3, 6, 20, -20, 100, -100]], requires_grad=True)
    assert_same(fuse(module), module, x, parameters=[*module.parameters()], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("offset", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_is_one_kernel_and_one_trace(offset, dtype):
    norm, traces = Norm(offset).to(dtype), []

    def f(h):
        traces.append(1)
        return norm(h)

    fused = opgen.fuse(f)
    tolerances = {"rtol": 0.03, "atol": 0.1} if dtype is torch.bfloat16 else {}
    for length in (3, 7):
        assert_same(
            fused, norm, randn(2, length, 16, dtype=dtype), parameters=[norm.weight], **tolerances
        )
        with torch.no_grad():
            norm.weight.mul_(0.5)
    assert len(traces) == 1
    assert opgen.show(fused, randn(2, 3, 16, dtype=dtype)).startswith("// fuse(f): 1 launch\n")


def test_a_decomposition_adds_no_rounding():
    x, y = randn(999, dtype=torch.bfloat16), randn(999, dtype=torch.bfloat16, seed=1)
    found = fuse(lambda x, y: F.silu(x) * y)(x, y)
    assert torch.equal(found, (F.silu(x.float()) * y.float()).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_comparisons_are_made_in_the_tensors_type(dtype):
    def f(x, s, wide):
        return x == 0.1, x > s, x * 3 <= 0.3, (x.int() + 2**24 + 1) == 2.0**24, wide * 2

    x = torch.tensor([0.1, 0.2], dtype=dtype)
    assert_same(fuse(f), f, x, 0.1, x.double())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_each_step_before_a_decision_is_rounded(dtype):
    def f(x, wide):
        tests = (x * x).isinf(), (x + 1) - 1 > 0, (x + 1).float() > 1, (x * x)[1:3].any()
        return *tests, (x * x).nan_to_num(0, 0, 0) > 1, (x * 10).floor() + wide

    x = torch.tensor([300, 1e-4, 1e-4, 1e-3, 0.7], dtype=dtype)
    assert_same(fuse(f), f, x, torch.zeros(5, dtype=torch.float64))


def test_an_argument_keeps_its_class_and_its_attributes():
    def f(x):
        return x * getattr(x, "gain", 1.0) * (1 + isinstance(x, nn.Parameter))

    fused, marked = fuse(f), randn(3)
    marked.gain = 3.0
    for x in (randn(3), marked, nn.Parameter(randn(3))):
        assert_same(fused, f, x)


def test_float_arguments_are_followed():
    def f(x, s):
        return (
            x * s,
            s / x,
            x.clamp(min=s),
            x.detach().half() * s,
            F.leaky_relu(x, s),
            x + torch.tensor(s),
            x.lerp(x * x, 1 - s),
        )

    fused = fuse(f)
    for s in (0.25, -1.5, np.float64(3), np.float64(0.7)):
        assert_same(fused, f, randn(5), s)


@pytest.mark.parametrize("tracked", [False, True])
def test_a_float_that_pytorch_has_read_is_followed_after_repeated_calls(tracked):
    fused, x = opgen.fuse(lambda x, s: F.leaky_relu(x, s)), randn(5).requires_grad_(tracked)
    for slope in (0.25, 0.25, 0.25, -1.5):
        torch.testing.assert_close(fused(x, slope), F.leaky_relu(x, slope))


def test_a_result_is_contiguous_where_the_function_asks():
    def f(x):
        return x.exp().transpose(0, 1).contiguous()

    assert_same(lambda x: fuse(f)(x).view(-1), lambda x: f(x).view(-1), randn(3, 4))


def test_a_list_of_ints_may_name_axes():
    def f(x, axes):
        return x.var(axes)

    fused = fuse(f)
    for axes in ([0, 1], [1, 2]):
        assert_same(fused, f, randn(2, 3, 4), axes)


def test_a_real_accumulator_inside_a_gradient():
    x, w = randn(3, 4), randn(4)
    expected = torch.func.grad(lambda x: accumulated(x, w).sum())(x)
    torch.testing.assert_close(opgen.grad(accumulated, backend="numpy")(x, w), expected)


def test_an_attribute_may_be_a_tensor_or_a_whole_float():
    alpha = torch.tensor(0.5)

    def f(x, axis):
        return ops.softmax(ops.elu(x, alpha), axis)

    fused = fuse(f)
    for axis in (0.0, 1.0):
        assert_same(fused, f, randn(2, 3), axis)
        alpha += 1


def test_autocast_is_followed():
    def f(x):
        return F.mse_loss(x, x * 2), ops.mse_loss(x, x * 2), x * 2

    fused, x = fuse(f), randn(5, dtype=torch.bfloat16)
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert_same(fused, f, x)


def test_the_other_transforms():
    def f(x, w):
        return without_gradient(F.gelu(x.transpose(0, 1)), w.unsqueeze(-1)).var(0)

    x, w, backend = randn(5, 3, 4), randn(4), {"backend": "numpy"}
    gradient = torch.func.grad(lambda *args: f(*args).sum(), 1)
    close = torch.testing.assert_close
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            per_sample = opgen.vmap(opgen.grad(f, 1), (0, None), **backend)(x, w)
            close(per_sample, torch.stack([gradient(each, w) for each in x]))
            y, pullback = opgen.vjp(f, x[0], w, **backend)
            close(pullback(y), torch.func.vjp(f, x[0], w)[1](y))
    close(
        opgen.jvp(f, (x[0], w), (None, w), **backend),
        torch.func.jvp(lambda w: f(x[0], w), (w,), (w,)),
    )
    close(torch.vmap(fuse(f), (0, None))(x, w), torch.stack([f(each, w) for each in x]))


@pytest.mark.parametrize("vmap", [opgen.vmap, lambda f: torch.vmap(f, randomness="different")])
def test_dropout_differs_between_samples(vmap):
    y = vmap(opgen.fuse(lambda x: F.dropout(x, 0.5)))(torch.ones(2, 200))
    assert set(y.flatten().tolist()) == {0, 2}
    assert not torch.equal(y[0], y[1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.exp(x - x.max(axis=-1, keepdims=True)) / x.size,
        lambda x: x + np.finfo(x.dtype).eps,
        lambda x: np.tanh(x.max(-1)) * (x > 0).mean(),
        lambda x: x.var(0, ddof=0).astype(x.dtype) + np.finfo(x.dtype).eps + np.std(x),
        lambda x: np.where(x > 0, x, np.arange(4, dtype="f")).transpose().copy(),
        lambda x: np.concatenate(np.split(x, 2, 1)[::-1], 1).sum(axis=0, keepdims=True),
    ],
)
def test_numpy_spellings_keep_numpys_meaning(f):
    x = randn(3, 4).detach()
    found = fuse(f)(x)
    assert type(found) is torch.Tensor
    np.testing.assert_allclose(found, f(x.numpy()), rtol=1e-5)
