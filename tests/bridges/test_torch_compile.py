"""Ops and fused functions under torch.compile, and `opgen.to_torch` under opcheck."""

import contextlib
import functools
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from torch_compiling import agree, compiled, fresh_compiler, randn  # noqa: F401 (a fixture)

import opgen
from opgen import ops, to_torch

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = torch.testing.assert_close
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]


scaled_gelu = opgen.fuse(lambda x, b, scale=1.0: (ops.gelu(x + b) * scale, [x + b]))

SAMPLES = {
    "gelu": lambda: (ops.gelu, (randn(5, 3).detach().t().requires_grad_(),), {}),
    "rms_norm": lambda: (ops.rms_norm, (randn(3, 5), randn(5)), {"eps": 1e-3}),
    "absent input": lambda: (ops.rms_norm, (randn(3, 5),), {"axis": [0, 1]}),
    "cross_entropy": lambda: (ops.cross_entropy, (randn(3, 5), torch.tensor([1, -100, 4])), {}),
    "dropout": lambda: (ops.dropout, (randn(3, 5),), {"keep_prob": 0.7, "seed": 2**64 - 1}),
    "glu": lambda: (ops.glu, (randn(3, 8),), {}),
    "gradient": lambda: (ops.gelu_grad, (randn(3, 5), randn(3, 5)), {}),
    "fused": lambda: (scaled_gelu, (randn(3, 5), randn(5), 0.5), {}),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    op, args, kwargs = SAMPLES[name]()
    assert set(torch.library.opcheck(to_torch(op), args, kwargs).values()) == {"SUCCESS"}


def test_opcheck_of_the_operators_in_a_captured_graph():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, w = randn(3, 5), randn(5)
    graph = make_fx(lambda x, w: ops.rms_norm(x, w), tracing_mode="symbolic")(x, w)
    (node,) = (node for node in graph.graph.nodes if "opgen" in str(node.target))
    operands = *node.args[:2], [x, w], []
    assert set(torch.library.opcheck(node.target, operands).values()) == {"SUCCESS"}
    agree(graph, lambda x, w: F.rms_norm(x, (7,), w, 1e-6), randn(4, 7), randn(7))


def test_a_fused_operator_takes_a_symbolic_int():
    from torch.fx.experimental.proxy_tensor import make_fx

    op, x = to_torch(opgen.fuse(lambda x, count: x * len(range(count)))), torch.ones(3)
    close(make_fx(lambda x: op(x, x.shape[0]), tracing_mode="symbolic")(x)(x), 3 * x)


def test_inductor_compiles_one_graph_for_all_sizes():
    norm, glu, loss = ops.rms_norm, to_torch(ops.glu), ops.cross_entropy

    def ours(x, w, target):
        return loss(glu(norm(x.t(), w)) * 2, target)

    def theirs(x, w, target):
        return F.cross_entropy(F.glu(F.rms_norm(x.t(), w.shape, w, 1e-6)) * 2, target)

    function, graphs = compiled(ours, "inductor")
    for rows, columns in ((5, 8), (9, 12), (3, 20)):
        agree(function, theirs, randn(columns, rows), randn(columns), torch.arange(rows) % 4)
    assert len(graphs) == 1


def test_ints_and_seeds_stay_symbolic():
    def step(x, count):
        return ops.adamw(x, x, x, x, count)[0], ops.dropout(x, seed=count)[1]

    function, graphs = compiled(step)
    for count in (2, 3, 4):
        x = torch.rand(50)
        close(function(x, count), step(x, count))
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_symbolic_seed_has_the_whole_range_and_no_more(backend):
    x = torch.ones(200)
    function, graphs = compiled(lambda x, seed: ops.dropout(x, seed=seed)[1], backend)
    for seed in (5, 2**63 + 5, 2**64 - 1, 2**32):
        assert function(x, seed).tolist() == ops.dropout(x.numpy(), seed=seed)[1].tolist()
    assert len(graphs) == 1
    for seed in (-3, 2**64):
        with pytest.raises(Exception, match="`seed` must be in"):
            function(x, seed)


def stepped(x, lr):
    state = [x.detach().clone() for _ in range(3)]
    ops.adamw(state[0], x.detach(), *state[1:], step=3, lr=lr, out=tuple(state))
    return state[0] * x


CHANGING_FLOATS = {
    "attribute": lambda x, v: ops.elu(x, alpha=v),
    "reduction": lambda x, v: ops.layer_norm(x, eps=v),
    "respelt": lambda x, v: ops.dropout(x, p=v, seed=1)[0],
    "in a branch": lambda x, v: ops.cross_entropy(x, torch.arange(3), label_smoothing=v),
    "input": lambda x, v: ops.mse_loss(x, v),
    "fused": lambda x, v: scaled_gelu(x, x, scale=v)[0],
    "out": stepped,
}


@pytest.mark.parametrize("name", CHANGING_FLOATS)
def test_a_changing_float_does_not_recompile(name):
    f = CHANGING_FLOATS[name]
    function, graphs = compiled(f, "inductor" if name == "attribute" else "aot_eager")
    for value in (0.25, 0.0, 0.7):
        agree(function, f, torch.rand(3, 5, requires_grad=True), value)
    assert len(graphs) == 1


def test_a_changing_float_is_checked_and_may_be_a_tensor():
    function, graphs = compiled(lambda x, p: ops.dropout(x, p=p, seed=1)[0])
    for p in torch.tensor([0.25, 0.5]):
        agree(function, lambda x, p: ops.dropout(x, p=float(p), seed=1)[0], randn(50), p.clone())
    assert len(graphs) == 1
    for p in (1.5, torch.tensor(1.5)):
        with pytest.raises(ValueError, match="0 <= p <= 1"):
            function(randn(50), p)


def test_a_float_that_chooses_a_shape_or_an_axis_is_guarded():
    head = "inputs: [x]\noutputs: [y]\nattrs: {a: {type: float}}\n"
    op = opgen.loads(head + "forward: y = x if a < 1 else sum(x)")
    function, _ = compiled(lambda x, a: torch.ones(op(x, a).shape))
    assert [function(torch.ones(3), a).shape for a in (0.5, 1.5, 0.7)] == [(3,), (), (3,)]
    with pytest.raises(Exception, match="decides the type"):
        function(torch.ones(3), torch.tensor(0.5))
    fused = opgen.fuse(lambda x, axis, pair: ops.softmax(x, axis=axis) * ops.relu(pair))
    function, x = compiled(lambda x, a, b: fused(x, a, [b, b]))[0], torch.randn(2, 2).double()
    for axis, factor in ((0.0, 2.5), (1.0, 2.5), (1.0, 3.5)):
        close(function(x, axis, factor), x.softmax(int(axis)) * factor)


@pytest.mark.parametrize("package", ["format_1", "format_2", "released_21558ea"])
def test_ops_of_older_packages_compile(package, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "build" / "data")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = __import__(package)
    op = module.scaled if package == "format_1" else functools.partial(module.gated, seed=5)
    agree(compiled(op)[0], op, randn(3, 4))


def test_every_way_to_call_an_op_compiles_once():
    own = opgen.loads("{name: triple, inputs: [x], outputs: [y], forward: y = 3 * x}")

    @functools.wraps(ops.relu)
    def wrapper(x):
        return ops.relu(x) + 1

    def ours(x):
        listed = sum(ops.tanh.each([x.detach(), -2 * x.detach()]))
        return own(x) + own.grad(x, x) + ops.relu_grad(x, x) + wrapper(x) + listed

    def theirs(x):
        return 6 * x + 2 * F.relu(x) + 1 + (x.tanh() - (2 * x).tanh()).detach()

    function, graphs = compiled(ours)
    for size in (3, 4):
        agree(function, theirs, randn(size))
        ours(randn(size))  # which teaches the dispatcher, and must not upset a guard
    assert len(graphs) == 1


def test_an_op_that_has_been_called_is_still_compiled():
    for _ in range(2):
        ops.relu(randn(3))
    function, graphs = compiled(ops.relu)
    agree(function, F.relu, randn(3))
    assert len(graphs) == 1


def test_numpy_arrays_alone_are_a_graph_break():
    x = np.linspace(-1, 1, 4)
    for op in (ops.relu, opgen.fuse(lambda x: np.maximum(x, 0))):
        found = torch.compile(lambda x, op=op: op(x) + 1, backend="aot_eager")(x)
        np.testing.assert_array_equal(found, np.maximum(x, 0) + 1)


def test_the_backward_takes_the_forwards_statistics():
    def saved_by(function):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel()) or each, lambda each: each
        ):
            function(randn(16, 256))
        return sorted(sizes)

    function = compiled(lambda x: ops.layer_norm(x))[0]
    assert saved_by(function) == saved_by(ops.layer_norm) != [16 * 256]
    for rows in (16, 2, 40):
        agree(function, lambda x: F.layer_norm(x, (256,)), randn(rows, 256))


def test_the_profiler_names_the_op_in_compiled_code():
    function, x = compiled(ops.softsign)[0], randn(4)
    function(x).sum().backward()
    with torch.profiler.profile() as profile:
        function(x).sum().backward()
    assert {"opgen::softsign", "opgen::softsign_grad"} <= {each.name for each in profile.events()}


def test_a_model_that_holds_an_operator_pickles():
    model = torch.nn.Identity()
    model.activation = to_torch(ops.gelu)
    assert pickle.loads(pickle.dumps(model)).activation is model.activation
    model.activation = to_torch(opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = 3 * x"))
    assert pickle.loads(pickle.dumps(model)).activation(torch.ones(1)).item() == 3


def test_a_size_that_chooses_a_shape_is_guarded():
    text = (
        "{name: shrink, inputs: [x], outputs: [y], forward: 'y = x if size(x, 0) < 4 else sum(x)'}"
    )
    op = opgen.loads(text)
    function, _ = compiled(lambda x: torch.ones(op(x).shape))
    assert [function(torch.ones(size)).shape for size in (3, 5, 2)] == [(3,), (), (2,)]


def test_sizes_that_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        function, _ = compiled(lambda x: ops.gelu(x[x > 0]).sum())
        agree(function, lambda x: F.gelu(x[x > 0]).sum(), randn(20))


def test_checks_run_on_every_call():
    function, _ = compiled(ops.glu)
    function(torch.ones(3, 8))
    with pytest.raises(ValueError, match="does not split"):
        function(torch.ones(3, 9))


def test_a_fused_function_compiles():
    op = to_torch(scaled_gelu)
    function, graphs = compiled(lambda x, b: op(x, b, scale=0.5)[0])
    for size in (5, 6):
        agree(function, lambda x, b: F.gelu(x + b) * 0.5, randn(3, size), randn(size))
    assert len(graphs) == 1


def test_a_fused_function_that_reads_numbers_in_python_is_guarded():
    op = opgen.fuse(lambda x, count: x * len(range(count)) * len(range(x.shape[0])))
    function, _ = compiled(lambda x, count: op(x, count))
    for size, count in ((3, 5), (4, 5), (4, 6)):
        close(function(torch.ones(size), count), torch.full((size,), float(size * count)))


def test_out_compiles():
    x, out = torch.randn(5), torch.empty(5)
    compiled(lambda x, out: ops.relu(x, out=out))[0](x, out)
    close(out, F.relu(x))


@pytest.mark.parametrize("compile", [False, True])
def test_torch_func_sees_through_the_operator(compile):
    def derivatives(gelu):
        def all_of_them(x):
            per_sample = torch.vmap(torch.func.grad(lambda x: gelu(x).sum()))(x)
            return per_sample, torch.func.jvp(gelu, (x,), (x.cos(),))[1]

        return all_of_them

    ours, x = derivatives(to_torch(ops.gelu)), torch.randn(3, 5)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compile else ours
    close(ours(x), derivatives(F.gelu)(x))


def test_dual_tensors_are_followed_or_refused():
    from torch.autograd import forward_ad

    gelu, x = to_torch(ops.gelu), torch.randn(5)

    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(gelu(forward_ad.make_dual(x, x))).tangent

    found = torch.compile(tangent, fullgraph=True, backend="aot_eager")(x)
    close(found, torch.func.jvp(F.gelu, (x,), (x,))[1])
    torch.compiler.reset()
    try:
        with pytest.raises(RuntimeError, match="cannot follow forward_ad"):
            torch.compile(tangent, fullgraph=True, backend="eager")(x)
    finally:
        with contextlib.suppress(RuntimeError):  # the graph stopped before it left the level
            torch._C._exit_dual_level(0)


def test_double_backward_through_the_operator():
    x = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(to_torch(ops.gelu), (x,))


@pytest.mark.parametrize("compile", [False, True])
def test_autocast(compile):
    gelu, norm = to_torch(ops.gelu), to_torch(ops.rms_norm)
    linear, weight, x = torch.nn.Linear(8, 8), randn(8), torch.randn(4, 8)

    def block(x):
        return norm(gelu(linear(x)), weight)

    with torch.autocast("cpu", torch.bfloat16):
        y = (compiled(block)[0] if compile else block)(x)
        hidden = F.gelu(linear(x).float()).bfloat16().float()
    expected = F.rms_norm(hidden, (8,), weight, 1e-6)
    close(y, expected.bfloat16())
    close(*(torch.autograd.grad(each.sum(), weight) for each in (y, expected)))


def test_redefining_an_op():
    def cell(x):
        return op(x)

    function, x = torch.compile(cell, fullgraph=True, backend="aot_eager"), randn(3)
    for factor in (2, 3):
        text = f"{{name: α, inputs: [x], outputs: [y], forward: y = {factor} * x}}"
        op = opgen.loads(text)
        agree(function, lambda x, factor=factor: factor * x, x)


def test_to_torch_registers_once_and_only_ops():
    assert to_torch(ops.gelu) is to_torch(ops.gelu)
    with pytest.raises(TypeError, match="to_torch takes an op"):
        to_torch(lambda x: x)


redrawn = opgen.loads(
    "{name: redrawn, inputs: [x], outputs: [y], forward: 'y = where(uniform() < 0.5, x, 0)'}"
)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_draws_follow_the_generator_and_survive_checkpoints(backend):
    from torch.utils.checkpoint import checkpoint

    drop, dropout = redrawn, ops.dropout

    def twice(x):
        first = checkpoint(lambda x: drop(x) * dropout(x)[0], x, use_reentrant=False)
        return first, drop(x), drop(x)

    function, x = compiled(twice, backend)[0], torch.ones(400, requires_grad=True)
    function(x)
    torch.manual_seed(1)
    checkpointed, second, third = results = function(x)
    assert not torch.equal(second, third) and not torch.equal(second, function(x)[1])
    (gradient,) = torch.autograd.grad(sum(results).sum(), x)
    close(gradient, 2 * checkpointed + second + third)
    torch.manual_seed(1)
    close(function(x), results)
