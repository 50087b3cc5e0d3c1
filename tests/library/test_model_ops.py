"""The ops that look up, scan, regroup and rank, against PyTorch, to the second derivative.

This tests their formulas, on the `numpy` back end. The generic suite holds the kernels to those.
"""

import numpy as np
import pytest

from opgen import ops

pytestmark = pytest.mark.peers
RNG = np.random.default_rng(0)
X, GATE = RNG.standard_normal((2, 6, 5, 8)), RNG.uniform(-1, 1, (2, 6, 5, 8))
TABLE, COS, SIN = RNG.standard_normal((3, 7, 8))
SCALE, BIAS = RNG.standard_normal((2, 6))
IDS = np.array([[0, 6, 2, 2, 5, 2], [6, 1, 0, 3, 3, 2]])
SEQUENCES, TAPS = X[..., 0, :], RNG.standard_normal((6, 11))
SCANS = [{}, {"axis": 0}, {"axis": 1, "reverse": True}, {"reverse": True}]
ACTIVATIONS = [{}, {"activation": "silu"}, {"activation": "swish"}]
PAIRINGS = [{}, {"interleaved": True}]
HEADS_FIRST = [{"head_axis": 1}, {"head_axis": -3, "interleaved": True}]
ROUTERS = [{"k": k, "renormalize": how} for k in (1, 3, 8) for how in (True, False)]

CASES = [
    ("embedding", [IDS, TABLE], [{}, {"padding_idx": 2}, {"padding_idx": 0}, {"padding_idx": -1}]),
    ("embedding", [np.array(3), TABLE], [{}, {"padding_idx": 3}]),
    ("cumsum", [X], SCANS),
    ("cumsum", [X[..., :0]], SCANS),
    ("logcumsumexp", [30 * X], [{}, {"axis": 1}]),
    ("logcumsumexp", [X.round()], [{}, {"axis": 0}]),  # with ties
    ("gated_recurrence", [GATE, X], SCANS),
    ("gated_recurrence", [GATE[0, :, :1], X], SCANS),
    ("gated_recurrence", [GATE, X[0, 0, :, :1]], SCANS),
    ("causal_conv1d", [SEQUENCES, TAPS[:, :4], BIAS], ACTIVATIONS),
    ("causal_conv1d", [SEQUENCES[0], TAPS, None], ACTIVATIONS),  # wider than the sequence
    ("causal_conv1d", [SEQUENCES[..., :1], TAPS[:, :1], BIAS], [{}]),
    ("causal_conv1d", [SEQUENCES[:0], TAPS[:, :2], BIAS], [{}]),
    ("rope_cached", [X, COS[:, :4], SIN[:, :4], IDS], PAIRINGS),
    ("rope_cached", [X, COS[:, :4], SIN[:, :4], IDS[0]], PAIRINGS),
    ("rope_cached", [X[0], COS, SIN, IDS[0]], PAIRINGS),
    ("rope_cached", [X, COS, SIN, IDS[:, :5]], HEADS_FIRST),
    ("rope_cached", [X, COS[:, :4], SIN[:, :4], IDS[0, :5]], HEADS_FIRST),
    ("rope_cached", [SEQUENCES, COS[:, :4], SIN[:, :4], IDS], PAIRINGS),  # with no heads
    ("group_norm", [X, SCALE, BIAS], [{"num_groups": n} for n in (1, 2, 6)]),
    ("group_norm", [SEQUENCES, SCALE, None], [{"num_groups": 3, "eps": 0.1}]),
    ("group_norm", [X[..., 0, 0], None, None], [{"num_groups": 2}]),
    ("group_norm", [X.reshape(2, 6, 5, 2, 4), SCALE, BIAS], [{"num_groups": 3}]),
    ("silu_and_mul", [X], [{}]),
    ("topk_softmax", [X], ROUTERS),
    ("topk_softmax", [X[:0]], ROUTERS[2:4]),
    ("kv_cache_write", [X[0], np.array([4, -1]), GATE[0, :2]], [{}]),
    ("kv_cache_write", [TABLE, np.array([[6, 0, -1], [-1, 3, 1]]), X[:, :3, 0]], [{}]),
    ("kv_cache_write", [SCALE, np.array([5, 2]), BIAS[:2]], [{}]),
    ("kv_cache_write", [TABLE, np.array(2), COS[0]], [{}]),
    ("kv_cache_write", [TABLE, IDS[0, :0], COS[:0]], [{}]),
]


def references(torch):
    functional = torch.nn.functional

    def cumsum(x, axis=-1, reverse=False):
        return x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)

    def logcumsumexp(x, axis=-1):
        """PyTorch's own has a second derivative of NaN."""
        prefixes = (x.narrow(axis, 0, t + 1) for t in range(x.shape[axis]))
        return torch.stack([each.logsumexp(axis) for each in prefixes], axis)

    def gated_recurrence(gate, x, axis=-1, reverse=False):
        order = -1 if reverse else 1
        gates, xs = (each.unbind(axis)[::order] for each in torch.broadcast_tensors(gate, x))
        states = [xs[0]]
        for a, b in zip(gates[1:], xs[1:]):
            states.append(a * states[-1] + b)
        return torch.stack(states[::order], axis)

    def causal_conv1d(x, weight, bias, activation=None):
        channels, width = weight.shape
        y = functional.conv1d(x, weight[:, None], bias, padding=width - 1, groups=channels)
        return (functional.silu(y) if activation else y)[..., : x.shape[-1]]

    def rope_cached(x, cos, sin, positions, interleaved=False, head_axis=-2):
        cos, sin = cos.detach()[positions], sin.detach()[positions]
        if cos.shape[-1] < x.shape[-1]:
            cos, sin = (
                t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1)
                for t in (cos, sin)
            )
        if cos.ndim < x.ndim:
            cos, sin = (t[(None,) * (x.ndim - 1 - t.ndim)].unsqueeze(head_axis) for t in (cos, sin))
        if interleaved:
            turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        else:
            turned = torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
        return x * cos + turned * sin

    def topk_softmax(logits, k, renormalize):
        weights, experts = logits.softmax(-1).topk(k)
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts

    def kv_cache_write(cache, slots, values):
        return cache.index_put((slots[slots >= 0],), values[slots >= 0])

    written = cumsum, logcumsumexp, gated_recurrence, causal_conv1d, rope_cached, topk_softmax
    return {function.__name__: function for function in (*written, kv_cache_write)} | {
        "embedding": functional.embedding,
        "group_norm": lambda x, w, b, num_groups, eps=1e-5: functional.group_norm(
            x, num_groups, w, b, eps
        ),
        "silu_and_mul": lambda x: functional.silu(x[..., :4]) * x[..., 4:],
    }


def derivatives(torch, function, arrays, **keys):
    """The results, the gradients of a loss, and those of the gradients' squares."""
    tensors = [a if a is None else torch.tensor(a, requires_grad=a.dtype == float) for a in arrays]
    leaves = [each for each in tensors if each is not None and each.requires_grad]
    results = function(*tensors, **keys)
    results = list(results) if isinstance(results, tuple) else [results]
    weights = torch.tensor(np.random.default_rng(1).standard_normal(results[0].shape))
    loss = (results[0].sin() * weights).sum()
    first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    second = torch.autograd.grad(sum((g * g).sum() for g in first), leaves, materialize_grads=True)
    return [each.detach().numpy() for each in (*results, *first, *second)]


@pytest.mark.parametrize(("name", "arrays", "branches"), CASES, ids=[case[0] for case in CASES])
def test_values_and_two_derivatives(name, arrays, branches):
    torch = pytest.importorskip("torch")
    for attrs in branches:
        expected = derivatives(torch, references(torch)[name], arrays, **attrs)
        actual = derivatives(torch, getattr(ops, name), arrays, **attrs, backend="numpy")
        for found, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-9, 1e-11, err_msg=str(attrs), strict=True)
