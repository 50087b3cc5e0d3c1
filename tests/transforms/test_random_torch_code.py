"""Random PyTorch functions, fused against plain: values, dtypes and gradients."""

import random

import pytest

import opgen

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("error::opgen.TraceWarning")]

# Of earlier values `a` and `b`, axes `i` and `j` of `a`, a flag `k` and a float argument `s`.
STEPS = """
a + b; a - s * b; a * b; a / (b.abs() + 1); torch.maximum(a, b); torch.add(a, b, alpha=2); 1 - a
torch.where(b > 0.1, a, s); a.masked_fill(b < 0, 2); a.clamp(-1, 2); a * (a.abs() > 0.3); a ** 2
a.tanh(); torch.sigmoid(a); F.gelu(a); F.silu(a); F.softplus(a); F.elu(a, 0.5)
a.abs().add(1).rsqrt(); a * torch.arange(a.shape[-1]); s / (a * a + 1); w * s
a.sum({i}, keepdim={k}); a.mean(dim={i}, keepdim={k}); a.amax({i}, {k}); a.var({i}, keepdim={k})
a.max({i}, {k})[0]; a.softmax({i}); a.log_softmax({i}); a.logsumexp({i}, {k}); a.norm(dim={i})
F.layer_norm(a, a.shape[-1:], eps=0.1); F.rms_norm(a, a.shape[-1:], eps=0.1); a.mean()
a.transpose({i}, {j}); a.unsqueeze({i}); a.squeeze({i}); a.movedim({i}, {j}); a[None]; a[..., 1:]
a[..., ::2]; a[-1]; a.chunk(2, {i})[-1]; torch.cat([a, -a], {i}); torch.stack([a, a * a], {i})
a.expand_as(a + b); a.narrow({i}, 0, 1); a.detach() * b; a / a.size({i})
a.float(); a.double(); a.type_as(b); a.clone().mul_(2).add_(1); (a > 0.1).int(); a.new_ones(1) + b
"""
CHOICES = [step.strip() for line in STEPS.strip().splitlines() for step in line.split(";")]


def arguments(rng, sizes):
    generator = torch.Generator().manual_seed(rng.randrange(2**32))
    x = torch.randn(sizes[::-1], generator=generator, dtype=torch.float64).permute(2, 1, 0)
    y = torch.randn(sizes[1], 1, generator=generator)
    return x.requires_grad_(), y.requires_grad_(), rng.uniform(-2, 2)


def program(rng, args, weight):
    """Keeps the steps that PyTorch takes, and that give finite values."""
    scope = {"torch": torch, "F": F, "w": weight} | dict(zip("xys", args))
    names, lines = ["w", "y", "x"], []
    while len(lines) < 7:
        a, b = rng.choice(names[-2:]), rng.choice(names)
        i, j = (rng.randrange(-scope[a].ndim, max(scope[a].ndim, 1)) for _ in "ij")
        step = rng.choice(CHOICES).format(i=i, j=j, k=rng.random() < 0.5)
        line = f"a, b = {a}, {b}; v{len(lines)} = {step}"
        try:
            exec(line, scope)
        except (RuntimeError, IndexError):
            continue
        value = scope[f"v{len(lines)}"]
        if value.isfinite().all() and 0 < value.numel() < 2000:
            names.append(f"v{len(lines)}")
            lines.append(line)
    source = "def f(x, y, s):\n    " + "\n    ".join([*lines, "return v6, v3"])
    exec(source, scope)
    return scope["f"], source


def outcome(f, args, weight):
    results = f(*args)
    inputs = [*args[:2], weight]
    total = sum((each * each.detach().sin()).sum() for each in results) + sum(
        map(torch.sum, inputs)
    )
    return results, torch.autograd.grad(total, inputs)


def check(seed, backend):
    rng = random.Random(seed)
    weight = torch.linspace(-1, 2, 4, requires_grad=True)
    f, source = program(rng, arguments(rng, (2, 6, 4)), weight)
    fused = opgen.fuse(f, backend=backend)
    for sizes in [(2, 6, 4), (4, 2, 4), (2, 6, 4)]:
        args = arguments(rng, sizes)
        try:
            expected = outcome(f, args, weight)
        except (RuntimeError, IndexError):
            assert sizes != (2, 6, 4)
            continue
        found = outcome(fused, args, weight)
        torch.testing.assert_close(
            found, expected, rtol=1e-3, atol=1e-3, equal_nan=True, msg=lambda m: f"{source}\n{m}"
        )


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("seed", range(150))
def test_fused_equals_plain(seed):
    check(seed, "numpy")


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(1000, 1006))
def test_fused_equals_plain_on_each_back_end(seed, backend):
    check(seed, backend)
