"""Ops on tensors, against PyTorch's own."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import opgen
from opgen import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = torch.testing.assert_close
pytestmark = pytest.mark.peers


def randn(*shape, dtype=None, grad=False):
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randn(shape, dtype=torch.float64, generator=generator)
    return values.to(dtype or torch.float64).requires_grad_(grad)


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = call()
    return result, saved


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments and results of each call that reaches the kernels."""
    from opgen.bridges.pytorch import memory

    calls, compute = [], memory.compute

    def spy(function, arguments, *rest):
        calls.append((arguments, compute(function, arguments, *rest)))
        return calls[-1][1]

    monkeypatch.setattr(memory, "compute", spy)
    return calls


def test_opgen_imports_no_peer():
    code = (
        "import sys, numpy, opgen; opgen.to_torch; opgen.ops.relu(numpy.ones(3), backend='numpy');"
        "assert not {'torch', 'dask', 'cupy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_gelu_and_its_gradient(name):
    dtype = getattr(torch, name)
    x, dy = randn(5, 33, dtype=dtype, grad=True), randn(5, 34, dtype=dtype)[:, 1:]
    wide = x.detach().double().requires_grad_()
    y, expected = ops.gelu(x), F.gelu(wide)
    close(y, expected.to(dtype))
    y.backward(dy)
    expected.backward(dy.double())
    close(x.grad, wide.grad.to(dtype))


@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_kernels_use_the_tensors_own_memory(name, monkeypatch):
    x = randn(6, 8, dtype=getattr(torch, name), grad=True)[1:, ::2]
    op = opgen.loads("{name: twice, inputs: [x], outputs: [y], forward: y = 2 * x}")
    function, seen = op._opgen[0].forward, []
    execute = function.execute

    def spy(arguments, *rest):
        seen.extend([arguments[0], *execute(arguments, *rest)])
        return seen[1:]

    monkeypatch.setattr(function, "execute", spy)
    y = op(x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    close(y, 2 * x)


def test_storage_can_still_be_resized():
    x, out = torch.ones(8), torch.ones(8)
    ops.relu(x, out=out)
    assert x.untyped_storage().resizable() and out.untyped_storage().resizable()


@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_a_result_can_be_changed_in_place(name):
    x = torch.ones(3, dtype=getattr(torch, name), requires_grad=True)
    ops.relu(x).mul_(3).sum().backward()
    assert x.grad.tolist() == [3, 3, 3]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_empty_and_scalar(shape):
    x = torch.ones(shape, requires_grad=True)
    ops.relu(x).sum().backward()
    close(x.grad, torch.ones(shape))


def test_unusual_tensors():
    x = randn(4, dtype=torch.float32)
    close(ops.relu(torch.complex(x, x).conj().imag), F.relu(-x))
    close(ops.relu(torch._efficientzerotensor(3)), torch.zeros(3))
    close(ops.relu(torch.arange(-1, 2)), torch.tensor([0.0, 0, 1], dtype=torch.float64))
    meta = ops.glu(torch.empty(3, 8, device="meta"))
    assert (meta.shape, meta.device.type) == ((3, 4), "meta")
    assert ops.mse_loss(torch.tensor(1.0), meta).is_meta
    with torch.inference_mode():
        close(ops.relu(x * 1), F.relu(x))

    class Tagged(torch.Tensor):
        pass

    assert type(ops.relu(x.as_subclass(Tagged))) is Tagged


def test_arrays_and_numbers_beside_tensors():
    x = randn(4, grad=True)
    (ops.mse_loss(x, np.ones(4)) + ops.mse_loss(2.0, x)).backward()
    close(x.grad, (x.detach() - 1) / 2 + (x.detach() - 2) / 2)


def test_bad_arguments():
    x = torch.ones(3)
    with pytest.raises(TypeError, match=r"`x` must hold real numbers, not torch.complex64"):
        ops.relu(x.to(torch.complex64))
    with pytest.raises(TypeError, match=r"`alpha`.*make it an input"):
        ops.elu(x, torch.tensor(1.0, requires_grad=True))
    with pytest.raises(ValueError, match="`input` is on cpu and `target` is on meta"):
        ops.mse_loss(x, x.to("meta"))
    with pytest.raises(ValueError, match="0 <= p <= 1"):
        ops.dropout(x, 1.5)
    with pytest.raises(TypeError, match="`x` must be a dense tensor, not sparse_coo"):
        ops.relu(x.to_sparse())
    with pytest.raises(RuntimeError, match=r"jit.trace"), pytest.warns(DeprecationWarning):
        torch.jit.trace(lambda x: ops.relu(x), x)


CASES = {
    "gelu": (ops.gelu, [(2, 3)]),
    "saved output": (ops.sigmoid, [(2, 3)]),
    "saved mask": (lambda x: ops.dropout(x, seed=3)[0] * x, [(2, 3)]),
    "reduction": (ops.rms_norm, [(2, 3), (3,)]),
}


@pytest.mark.parametrize("case", CASES)
def test_derivatives_match_finite_differences(case):
    function, shapes = CASES[case]
    inputs = [randn(*shape, grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs)


def test_third_derivative():
    def third(function):
        x = randn(6, grad=True)
        value = function(x)
        for _ in range(3):
            (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        return value

    close(third(ops.gelu), third(F.gelu))


def test_cotangents_of_any_strides():
    uses = [
        lambda y: y.sum(),
        lambda y: (torch.cat([y, y.detach()], 1) * randn(4, 10)).sum(),
        lambda y: (y.t().contiguous() * randn(5, 4)).sum(),
    ]
    x = randn(4, 5, grad=True)
    for use in uses:
        close(*(torch.autograd.grad(use(gelu(x)), x) for gelu in (ops.gelu, F.gelu)))


def test_inputs_survive_the_backward():
    a, target = randn(6, 5, grad=True), torch.tensor([0, 1, 4, -100, 2, 2])
    losses = [loss(a.exp(), target) for loss in (ops.cross_entropy, F.cross_entropy)]
    close(*losses)
    close(*(torch.autograd.grad(loss, a) for loss in losses))


def test_only_what_the_gradient_reads_is_saved():
    x, b = randn(4, 5, grad=True), randn(5, grad=True)
    y, saved = saved_by(lambda: ops.sigmoid(x))
    assert [t.data_ptr() for t in saved] == [y.data_ptr()]
    (_, mask), saved = saved_by(lambda: ops.dropout(x))
    assert [t.data_ptr() for t in saved] == [mask.data_ptr()] and not mask.requires_grad
    op = opgen.loads("{name: affine, inputs: [x, w, b], outputs: [y], forward: y = x * w + b}")
    w = randn(4, 1)
    y, saved = saved_by(lambda: op(x, w, b))
    assert [t.data_ptr() for t in saved] == [w.data_ptr()]
    close(*(torch.autograd.grad(each.sum(), (x, b)) for each in (y, x * w + b)))


def test_an_unsaved_input_is_freed():
    hidden = randn(4, grad=True) * 2
    y, alive = ops.sigmoid(hidden), weakref.ref(hidden)
    gc.disable()
    try:
        del hidden
        assert alive() is None
        alive = weakref.ref(y)
        del y
        assert alive() is None
    finally:
        gc.enable()


def test_only_needed_gradients_are_computed(kernel_calls):
    ops.rms_norm(randn(2, 3, grad=True), randn(3)).sum().backward()
    assert [result is not None for result in kernel_calls[-1][1]] == [True, False]


def test_an_unused_output_has_no_cotangent():
    op = opgen.loads(
        "{name: pair, inputs: [x], outputs: [a, b], saves: [a, b],"
        ' forward: "a = exp(x)\\nb = exp(2 * x)", backward: dx = da * a + 2 * db * b}'
    )
    x = randn(3, grad=True)
    for at in (0, 1):
        (found,) = torch.autograd.grad(op(x)[at].sum(), x)
        close(found, (at + 1) * torch.exp((at + 1) * x))


def test_an_op_without_a_gradient_says_so():
    op = opgen.loads("{name: hard, inputs: [x], outputs: [y], forward: y = 2 * x, backward: none}")
    y = op(randn(3, grad=True))
    with pytest.raises(TypeError, match="`hard` has no gradient"):
        y.sum().backward()
    with pytest.raises(TypeError, match="`hard` has no gradient"):
        torch.func.jvp(op, (randn(3),), (randn(3),))


def test_out_bumps_the_version():
    weight, x = randn(4, grad=True), randn(4)
    loss = (weight * x).sum()
    assert ops.relu(x, out=x) is x
    close(x, F.relu(randn(4)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_is_refused_where_autograd_needs_it():
    x, tracked = randn(4), randn(4, grad=True)
    for source, out in ((tracked, x), (x, tracked)):
        with pytest.raises(RuntimeError, match="`out=` cannot be differentiated"):
            ops.relu(source, out=out)
    with pytest.raises(RuntimeError, match="`out=` cannot be differentiated"):
        torch.func.jvp(lambda x: ops.relu(x, out=torch.empty_like(x)), (x,), (x,))
    with pytest.raises(TypeError, match="must hold tensors"):
        ops.relu(x, out=np.ones(4))
    with pytest.raises(ValueError, match="overlaps itself"):
        ops.relu(x, out=randn(1).expand(4))
    close(x, randn(4))


def test_adamw_updates_parameters_in_place():
    ours, theirs = (torch.nn.Parameter(randn(7)) for _ in range(2))
    optimiser, moments = torch.optim.AdamW([theirs]), torch.zeros(2, 7, dtype=torch.float64)
    for step in (1, 2, 3):
        theirs.grad = randn(7) * step
        optimiser.step()
        with torch.no_grad():
            ops.adamw(ours, theirs.grad, *moments, step, out=(ours, *moments))
    close(ours, theirs)


def _tangent(f):
    return lambda x, w: torch.func.jvp(f, (x, w), (x.cos(), w.sin()))[1]


def _total(f):
    return lambda x, w: f(x, w).sin().sum()


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(_total(f), (0, 1)),
    "jvp": _tangent,
    "jvp of jvp": lambda f: _tangent(_tangent(f)),
    "vmap": lambda f: lambda x, w: torch.vmap(f, (1, None))(x.t(), w),
    "vmap of the weight": lambda f: lambda x, w: torch.vmap(f, (None, 0))(w, x),
    "per-sample grad": lambda f: torch.vmap(torch.func.grad(_total(f), 1), (0, None)),
    "grad of vmap": lambda f: torch.func.grad(_total(torch.vmap(f, (0, None))), (0, 1)),
    "jacrev": torch.func.jacrev,
    "hessian": lambda f: torch.func.hessian(_total(f)),
    "vjp": lambda f: lambda x, w: torch.func.vjp(f, x, w)[1](x),
    "linearize": lambda f: lambda x, w: torch.func.linearize(f, x, w)[1](x.cos(), w.sin()),
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name):
    def plain(x, w):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w

    x, w = randn(2, 3), randn(3)
    close(TRANSFORMS[name](ops.rms_norm)(x, w), TRANSFORMS[name](plain)(x, w))


def test_fused_functions_and_gradient_ops():
    x, b = randn(4, 5, grad=True), randn(5, grad=True)
    y, expected = opgen.fuse(lambda x: ops.gelu(x + b) * 2)(x), F.gelu(x + b) * 2
    close(y, expected)
    close(*(torch.autograd.grad(each.sum(), (x, b)) for each in (y, expected)))
    close(ops.gelu_grad(x, b), torch.autograd.grad(F.gelu(x), x, b.expand(4, 5))[0])


# Its gradient draws the mask again, where dropout's reads a saved one.
redrawn = opgen.loads(
    "{name: redrawn, inputs: [x], outputs: [y], forward: 'y = where(uniform() < 0.5, x, 0)'}"
)
RANDOM = {"saved": lambda x: ops.dropout(x)[0], "redrawn": redrawn}


def test_manual_seed_reproduces_draws():
    def masks(seed):
        torch.manual_seed(seed)
        return [ops.dropout(torch.ones(200))[1].tolist() for _ in range(2)]

    first, second = masks(1)
    assert masks(1) == [first, second] and first != second and masks(2)[0] != first


def test_opgens_vjp_draws_from_torchs_generator():
    x = torch.ones(200)
    torch.manual_seed(1)
    y, pullback = opgen.vjp(redrawn, x)
    torch.manual_seed(1)
    close(y, redrawn(x))
    close(pullback(x), (y,))


def test_an_explicit_seed_gives_numpys_mask_and_leaves_the_generator():
    state, seed = torch.get_rng_state(), 2**64 - 5
    mask = ops.dropout(torch.ones(200), seed=seed)[1]
    assert mask.tolist() == ops.dropout(np.ones(200), seed=seed, backend="numpy")[1].tolist()
    close(torch.get_rng_state(), state)
    with pytest.raises(TypeError, match="same `seed=`"):
        redrawn.grad(torch.ones(3), torch.ones(3))


def test_a_fused_function_draws_what_its_ops_do():
    def twice(x):
        return redrawn(redrawn(x))

    x, results = torch.ones(200, requires_grad=True), []
    for function in (twice, opgen.fuse(twice)):
        torch.manual_seed(4)
        results.append(function(x))
    close(*results)
    close(torch.autograd.grad(results[1].sum(), x)[0], results[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", RANDOM)
def test_checkpoint_recomputes_the_same_mask(name, reentrant):
    from torch.utils.checkpoint import checkpoint

    x = torch.ones(200, requires_grad=True)
    y = checkpoint(lambda x: RANDOM[name](x) * x, x, use_reentrant=reentrant)
    torch.rand(1)
    y.sum().backward()
    close(x.grad, 2 * y.detach())
    assert 0 < y.count_nonzero() < 200


@pytest.mark.parametrize("name", RANDOM)
def test_randomness_under_vmap(name):
    drop, x = RANDOM[name], torch.ones(3, 100)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(drop)(x)

    def total(x):
        y = drop(x)
        return y.sum(), y

    for randomness, distinct in (("same", 1), ("different", 3)):
        mapped = torch.vmap(torch.func.grad(total, has_aux=True), randomness=randomness)
        gradient, y = mapped(x)
        close(gradient, y)
        assert len(y.unique(dim=0)) == distinct
    unmapped = torch.vmap(lambda _: drop(x[:1]), randomness="different")(x)
    assert unmapped.shape == (3, 1, 100) and len(unmapped.unique(dim=0)) == 3
    jacobian, y = torch.func.jacrev(lambda x: (drop(x),) * 2, has_aux=True)(x[0])
    close(jacobian, torch.diag(y))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors():
    x = randn(5, 33, dtype=torch.float32).cuda().requires_grad_()
    gelu = opgen.to_torch(ops.gelu)
    for function in (ops.gelu, torch.compile(lambda x: gelu(x), fullgraph=True)):
        y, expected = function(x), F.gelu(x)
        close(y, expected)
        close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))


def test_vmap_allows_a_random_op_that_does_not_draw():
    x = torch.ones(3, 4)
    close(torch.vmap(lambda x: ops.dropout(x, training=False)[0])(x), x)


@pytest.mark.parametrize("kind", [np.array, list])
def test_the_gradient_sees_host_arguments_as_they_were_in_the_forward(kind):
    x, target, axes = randn(2, 3, grad=True), kind([0, 1]), kind([0])
    loss = ops.cross_entropy(ops.softmax(x, axes), target)
    expected = F.cross_entropy(x.softmax(0), torch.tensor([0, 1]))
    target[:], axes[0] = [2, 2], 1
    close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))


def test_an_empty_list_of_targets_stays_a_list_of_ints():
    x = randn(0, 3, grad=True)
    ops.cross_entropy(x, [], reduction="sum").backward()
    assert x.grad.shape == (0, 3)


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
def test_tensors_that_are_not_dense_are_refused():
    x = randn(3, 4)
    nested = [torch.nested.nested_tensor([x, x[:1]], layout=k) for k in (torch.jagged, x.layout)]
    for tensor in (x.to_sparse(), x.to_sparse_csr(), *nested):
        with pytest.raises(TypeError, match="elu: `x` must be a dense tensor"):
            ops.elu(tensor)
