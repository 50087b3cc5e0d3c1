"""Each library op against PyTorch, in value and gradient, at kinks and over attribute branches."""

import numpy as np
import pytest
import test_model_ops
import test_quantizers

from opgen import ops

pytestmark = pytest.mark.peers
RNG = np.random.default_rng(0)
KINKS = [-6, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6]
X = np.append(KINKS, 3 * RNG.standard_normal(49)).reshape(3, 5, 4)
OTHER, UNIT = RNG.standard_normal(X.shape), RNG.uniform(0.01, 0.99, X.shape)
ROW, CHANNELS, PLANE = (RNG.uniform(0.5, 2, shape) for shape in (4, 5, (5, 4)))
LABELS = np.array([[0, 4, -100, 2], [1, 1, 3, 0], [-100, 2, 2, 4]])
REDUCTIONS = [{"reduction": how} for how in ("none", "sum", "mean")]
TRAINING = [{}, {"p": 0.25}, {"p": 0}, {"training": False}]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def references(torch):
    """For the ops that `torch.nn.functional` lacks, or calls differently."""
    functional = torch.nn.functional

    def dropped(x, shape, p=0.5, training=True):
        """PyTorch has another stream, so the mask is the one that `dropout` is tested to give."""
        mask = ops.dropout(np.ones(shape), p, seed=1, backend="numpy")[1]
        return x * torch.from_numpy(mask) / (1 - p) if training else x

    def channels(x, **keys):
        return dropped(x, (*x.shape[:2], *[1] * (x.ndim - 2)), **keys)

    def normed(function, eps):
        def reference(x, *weights, axis=-1, eps=eps):
            axes = tuple(np.atleast_1d(axis).tolist())
            last = tuple(range(-len(axes), 0))
            x = x.movedim(axes, last)
            return function(x, x.shape[last[0] :], *weights, eps=eps).movedim(last, axes)

        return reference

    def rope(x, cos, sin, interleaved=False):
        parts = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = torch.complex(*parts) * torch.complex(cos, sin)
        parts = turned.real, turned.imag
        return torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)

    def focal(x, t, alpha=0.25, gamma=2, reduction="none"):
        right = x.sigmoid() * t + (1 - x.sigmoid()) * (1 - t)
        each = functional.binary_cross_entropy_with_logits(x, t, reduction="none")
        each = (
            each * (1 - right) ** gamma * (alpha * t + (1 - alpha) * (1 - t) if alpha >= 0 else 1)
        )
        return each if reduction == "none" else getattr(each, reduction)()

    def binary(x, target, weight=None, pos_weight=None, reduction="mean"):
        # PyTorch does not differentiate its weights, so they are applied here.
        sides = (
            functional.binary_cross_entropy_with_logits(x, x * 0 + t, reduction="none")
            for t in (1, 0)
        )
        each = target * next(sides) * (1 if pos_weight is None else pos_weight)
        each = (each + (1 - target) * next(sides)) * (1 if weight is None else weight)
        return each if reduction == "none" else getattr(each, reduction)()

    layer_norm, rms_norm = normed(functional.layer_norm, 1e-5), normed(functional.rms_norm, 1e-6)
    return {
        "log_sigmoid": functional.logsigmoid,
        "logit": torch.logit,
        "softplus": lambda x, beta=1: functional.softplus(x, beta, threshold=700),
        "softmax": lambda x, axis=-1: functional.softmax(x, axis),
        "log_softmax": lambda x, axis=-1: functional.log_softmax(x, axis),
        "glu": lambda x, axis=-1: functional.glu(x, axis),
        "swiglu": lambda gate, up: functional.silu(gate) * up,
        "geglu": lambda gate, up: functional.gelu(gate) * up,
        "bias_gelu": lambda x, bias: functional.gelu(x + bias),
        "dropout": lambda x, **keys: dropped(x, x.shape, **keys),
        "dropout_nd": lambda x, axis, **keys: channels(x, **keys),
        **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d"), channels),
        "drop_path": lambda x, **keys: dropped(x, (3, 1, 1), **keys),
        "bias_dropout_add": lambda x, b, r, **keys: dropped(x + b, x.shape, **keys) + r,
        "dropout_add_layer_norm": lambda x, r, w, b, **keys: layer_norm(
            dropped(x, x.shape, **keys) + r, w, b
        ),
        "layer_norm": layer_norm,
        "rms_norm": rms_norm,
        "add_rms_norm": lambda x, r, w: (rms_norm(x + r, w), x + r),
        "rope": rope,
        "sigmoid_focal_loss": focal,
        "binary_cross_entropy_with_logits": binary,
        "cross_entropy": lambda x, t, w, **keys: functional.cross_entropy(
            x, t, w if w is None else w.detach(), **keys
        ),
    }


PLAIN = str.split("""
    relu relu6 selu silu mish softsign hardsigmoid hardswish tanh tanhshrink sigmoid log_sigmoid
""")
SMOOTHING = [{"label_smoothing": s, **r} for s in (0, 0.2) for r in REDUCTIONS]
CASES = [
    *((name, [X], [{}]) for name in PLAIN),
    # PyTorch rounds celu's alpha to float32 in the gradient, so this one is exact there.
    *((name, [X], [{}, {"alpha": 1.75}]) for name in ("elu", "celu")),
    *((name, [X], [{}, {"lambd": 2}]) for name in ("softshrink", "hardshrink")),
    *((name, [X], [{}, {"axis": 0}, {"axis": 1}]) for name in ("softmax", "log_softmax")),
    *((name, [X, OTHER], [{}]) for name in ("swiglu", "geglu")),
    *((name, [X], TRAINING) for name in ("dropout", "dropout1d", "drop_path")),
    ("dropout2d", [X[..., None]], TRAINING),
    ("dropout3d", [X[..., None, None]], TRAINING),
    ("dropout_nd", [X], [{"axis": (0, 1), **keys} for keys in TRAINING]),
    ("leaky_relu", [X], [{}, {"negative_slope": -2}]),
    ("prelu", [X, CHANNELS], [{}]),
    ("prelu", [X, CHANNELS[:1]], [{}]),
    ("gelu", [X], [{}, {"approximate": "tanh"}]),
    ("softplus", [X], [{}, {"beta": 5}, {"beta": -2}]),
    ("hardtanh", [X], [{}, {"min_val": -2, "max_val": 3}]),
    ("logit", [np.append(UNIT, [0, 0.25, 0.75, 1, -1, 2])], [{}, {"eps": 0.25}]),
    ("glu", [X], [{}]),
    ("glu", [X.T], [{"axis": 0}]),
    ("bias_gelu", [X, ROW], [{}]),
    ("bias_dropout_add", [X, ROW, OTHER], TRAINING),
    ("dropout_add_layer_norm", [X, OTHER, ROW, -ROW], TRAINING),
    ("layer_norm", [X, None, None], [{}, {"axis": 0, "eps": 0.1}]),
    ("layer_norm", [X, CHANNELS, None], [{"axis": 1}]),
    ("layer_norm", [X, PLANE, -PLANE], [{"axis": (1, 2)}]),
    ("rms_norm", [X, None], [{}]),
    ("rms_norm", [X, PLANE.T], [{"axis": (2, 1), "eps": 0.1}]),
    ("add_rms_norm", [X, OTHER, ROW], [{}]),
    ("rope", [X, PLANE[:, :2], PLANE[:, 2:]], [{}, {"interleaved": True}]),
    ("mse_loss", [X, OTHER], [{}, *REDUCTIONS]),
    ("huber_loss", [X, X * 0], [{}, {"delta": 2}, *REDUCTIONS]),
    ("kl_div", [X, UNIT], [{}, {"log_target": True}, {"reduction": "batchmean"}, *REDUCTIONS]),
    (
        "sigmoid_focal_loss",
        [X, UNIT.round()],
        [{"alpha": -1, "gamma": 1.5}, {"gamma": 0}, *REDUCTIONS],
    ),
    ("binary_cross_entropy_with_logits", [X, UNIT, None, None], REDUCTIONS),
    ("binary_cross_entropy_with_logits", [X, UNIT, PLANE, ROW], [{}]),
    ("cross_entropy", [X, LABELS, None], SMOOTHING),
    ("cross_entropy", [X, LABELS, CHANNELS], SMOOTHING),
    ("cross_entropy", [X, LABELS % 5, CHANNELS], [{"ignore_index": 2}]),
]


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize(("name", "arrays", "branches"), CASES, ids=[case[0] for case in CASES])
def test_values_and_gradients(backend, torch, name, arrays, branches):
    function = getattr(ops, name)
    reference = references(torch).get(name) or getattr(torch.nn.functional, name)
    # PyTorch's own slope of hardsigmoid is a float32 1/6.
    rtol = 1e-7 if name == "hardsigmoid" else 1e-9
    for attrs in branches:
        tensors = [
            a if a is None else torch.tensor(a, requires_grad=a.dtype == float) for a in arrays
        ]
        expected = as_list(reference(*tensors, **attrs))
        dys = [np.random.default_rng(at).standard_normal(y.shape) for at, y in enumerate(expected)]
        torch.autograd.backward(expected, [torch.tensor(dy) for dy in dys])

        keys = {**attrs, "backend": backend} | ({"seed": 1} if "drop" in name else {})
        results = as_list(function(*arrays, **keys))
        saved = results[-1:] if name == "sigmoid" or results[-1].dtype != float else arrays
        gradients = as_list(function.grad(*saved, *dys, **keys))
        wanted = [y.detach() for y in expected] + [t if t is None else t.grad for t in tensors]
        for actual, value in zip(results[: len(expected)] + gradients, wanted):
            assert (actual is None) == (value is None)
            if value is not None:
                assert actual.shape == value.shape
                np.testing.assert_allclose(actual, value.numpy(), rtol, 1e-13, err_msg=str(attrs))


def test_adamw_steps_in_place(backend, torch):
    param, state = torch.tensor(X, requires_grad=True), (X.copy(), 0 * X, 0 * X)
    optimiser = torch.optim.AdamW([param])
    for step in (1, 2, 3):
        param.grad = torch.tensor(OTHER**step)
        optimiser.step()
        ops.adamw(state[0], OTHER**step, *state[1:], step, out=state, backend=backend)
    np.testing.assert_allclose(state[0], param.detach().numpy(), 1e-12)


def test_every_op_is_compared():
    compared = {case[0] for case in (*CASES, *test_model_ops.CASES)} | {"adamw"}
    assert compared | test_quantizers.COMPARED == {
        n for n in ops.__all__ if not n.endswith("_grad")
    }
