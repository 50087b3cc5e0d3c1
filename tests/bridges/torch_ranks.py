"""One rank's checks of sharded tensors: `python torch_ranks.py RANK RANKS FOLDER [CHECK...]`.

Expected values come from PyTorch's own layers, or from the `numpy` back end on whole tensors.
"""

import copy
import datetime
import itertools
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing import assert_close

import opgen
from examples.optimizer import AdamW
from opgen import ops

torch.manual_seed(0)
X, DY = torch.randn(2, 7, 10, dtype=torch.float64)
ROW, COLUMN, TARGET = X[0] + 4, DY[:, :1].clone(), torch.tensor([3, 0, 9, -100, 5, 5, 1])
CUBE = torch.randn(2, 3, 5, dtype=torch.float64)
IDS = torch.tensor([[3, 0, 6], [5, 5, 1], [6, 2, 3]])
HOLED = X.where(torch.eye(7, 10) == 0, torch.nan)

same = partial(assert_close, rtol=1e-11, atol=1e-13, equal_nan=True)


def formula(text, inputs="x"):
    inputs = ", ".join(f"{n}: {{dtype: {'int' if n == 'i' else 'float'}}}" for n in inputs)
    return opgen.loads(f"{{name: f, inputs: {{{inputs}}}, outputs: [y], forward: '{text}'}}")


def regularised(x, w):
    return F.silu(ops.rms_norm(x, w)).square().mean() + x.softmax(0)


CASES = {
    "broadcast": (ops.bias_gelu, COLUMN, ROW),
    "number": (partial(ops.mse_loss, target=0.5), X),
    "array": (partial(ops.bias_gelu, bias=ROW.numpy()), X),
    "softmax": (partial(ops.softmax, axis=0), X),
    "layer_norm": (ops.layer_norm, X, ROW, -ROW),
    "along": (ops.prelu, CUBE, CUBE[0, :, 0]),
    "cross_entropy": (partial(ops.cross_entropy, label_smoothing=0.1), X, TARGET),
    "split": (ops.rope, X, DY[:, :5], DY[:, 5:]),
    "mask": (partial(ops.dropout1d, seed=5), CUBE),
    "redraw": (partial(ops.dropout_add_layer_norm, seed=5), X, DY, ROW),
    "position": (partial(formula("y = x * index(x, 0) / size(x, 1) + normal()"), seed=1), X),
    "extremes": (formula("y = max(x, 0) - min(x, 1) + sum(x > 0, 0)"), HOLED),
    "outer product": (formula("y = expand_dims(x, 1) * x"), ROW),
    "one row": (ops.rms_norm, X[:1], ROW),
    "no rows": (ops.bias_gelu, X[:0], ROW),
    "fused": (opgen.fuse(regularised), X, ROW),
    "grad": (opgen.grad(lambda x, w: regularised(x, w).sum(), (0, 1)), X, ROW),
    "embedding": (lambda w, ids, **given: ops.embedding(ids, w, **given), X, IDS),
    "cache": (ops.kv_cache_write, X, torch.tensor([5, -1, 0]), DY[:3]),
    "scatter": (formula("y = scatter(x, i[:, None], x[i] + 1, 0)", "xi"), X, IDS.view(-1)),
    "scan": (formula("y = recur(tanh(x), x[::-1], 0) * arange(size(x, 1))"), X),
    "ranks": (formula("y = gather(x, argtopk(x, 3, 1), 1) * argmax(x) + argmin(x, 0)[:, :3]"), X),
    "groups": (partial(ops.group_norm, num_groups=5), X, ROW),
}


def spread(tensor, mesh, placements):
    """A Partial gets unequal parts, so that no rank's part could pass for the sum."""
    placed = [
        each if each.is_shard() and each.dim < tensor.ndim else Replicate() for each in placements
    ]
    local = distribute_tensor(tensor.clone(), mesh, placed, src_data_rank=None).to_local()
    for at, each in enumerate(placements):
        if each.is_partial() and tensor.is_floating_point():
            share = -1 if mesh.get_local_rank(at) else mesh.size(at)
            local, placed[at] = local * share, each
    stride = tensor.contiguous().stride()
    return DTensor.from_local(local.contiguous(), mesh, placed, shape=tensor.shape, stride=stride)


def whole(values):
    return [value.full_tensor() if isinstance(value, DTensor) else value for value in values]


def with_gradients(function, arguments, place=lambda tensor: tensor):
    leaves = [each.requires_grad_() for each in arguments if each.is_floating_point()]
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    ramp = torch.arange(results[0].numel()).view(results[0].shape).double().cos()
    return [*results, *torch.autograd.grad(results[0], leaves, place(ramp))]


def compare(mesh, layouts, names, backend):
    """The first argument, the others and the cotangent each have a placement of their own."""
    for name in names:
        op, *arguments = CASES[name]
        expected = with_gradients(partial(op, backend="numpy"), [a.clone() for a in arguments])
        for first, others, last in layouts:
            given = [spread(a, mesh, others if at else first) for at, a in enumerate(arguments)]
            place = partial(spread, mesh=mesh, placements=last)
            found = with_gradients(partial(op, backend=backend), given, place)
            assert all(isinstance(each, DTensor) for each in found)
            same(whole(found), expected, msg=lambda m, c=(name, first, others): f"{c}: {m}")


def placements(mesh):
    rows, columns, copies, parts = [Shard(0)], [Shard(1)], [Replicate()], [Partial()]
    layouts = [(rows, copies, rows), (columns, rows, columns), (parts, columns, parts)]
    compare(mesh, [*layouts, (copies, rows, copies)], CASES, "numpy")
    compare(mesh, layouts[:1], ["position", "one row"], "cpu")


def two_dimensions(mesh):
    grid = init_device_mesh("cpu", (mesh.size() // 2, 2))
    pairs = list(itertools.product([Shard(0), Shard(1), Partial()], repeat=2))
    layouts = [(pair, pairs[at - 2], pair) for at, pair in enumerate(pairs)]
    names = ["cross_entropy", "redraw"] if mesh.size() == 2 else CASES
    compare(grid, layouts if mesh.size() > 2 else layouts[:4], names, "numpy")


def communication(mesh):
    x, w = spread(X, mesh, [Shard(0)]), spread(ROW, mesh, [Replicate()])
    with CommDebugMode() as log:
        y = ops.rms_norm(x.requires_grad_(), w.requires_grad_())
        y.backward(y.detach())
    assert log.get_total_counts() == 0
    assert [*y.placements, *x.grad.placements, *w.grad.placements] == [
        Shard(0),
        Shard(0),
        Partial(),
    ]
    # Only the rows' statistics travel, and a loss is whole on every rank.
    logits = spread(X, mesh, [Shard(1)])
    assert ops.softmax(logits).placements == (Shard(1),)
    same(ops.mse_loss(logits, 0.0).item(), X.square().mean().item())


def lookups(mesh):
    """Neither a table nor the positions in it are gathered, and a cache stays where it is."""
    rows, copies = partial(spread, mesh=mesh, placements=[Shard(0)]), [Replicate()]
    table, ids, expected = spread(X, mesh, copies).requires_grad_(), rows(IDS), X.clone()
    with CommDebugMode() as log:
        y = ops.embedding(ids, table, backend="cpu")
        y.backward(y.detach())
    assert log.get_total_counts() == 0
    assert [*y.placements, *table.grad.placements] == [Shard(0), Partial()]
    F.embedding(IDS, expected.requires_grad_()).backward(X[IDS])
    same(table.grad.full_tensor(), expected.grad)
    table, ids = rows(X), spread(IDS, mesh, copies)
    with CommDebugMode() as log:
        y = ops.embedding(ids, table, backend="cpu")
    assert [str(kind) for kind in log.get_comm_counts()] == ["c10d_functional.all_reduce"]
    same(y.full_tensor(), X[IDS])
    slots, values = torch.tensor([6, -1, 2, 2**62]), DY[:4]
    given = spread(slots, mesh, copies), spread(values, mesh, copies)
    with CommDebugMode() as log:
        assert ops.kv_cache_write(table, *given, out=table, backend="cpu") is table
    assert log.get_total_counts() == 0
    same(table.full_tensor(), X.index_copy(0, slots[::2], values[::2]))


def half_sums(mesh):
    """The ranks' parts are 257 and -256, and bfloat16 cannot hold the first."""
    x = torch.tensor([256, 1, -256, 0], dtype=torch.bfloat16)
    total = formula("y = sum(x)")(spread(x, mesh, [Shard(0)]))
    assert total.dtype == torch.bfloat16 and total.item() == 1


def seeds(mesh):
    torch.manual_seed(7)
    expected = with_gradients(ops.dropout_add_layer_norm, [X.clone(), DY.clone()])
    for placed in ([Shard(1)], [Replicate()]):
        torch.manual_seed(7 + mesh.get_rank())
        place = partial(spread, mesh=mesh, placements=placed)
        found = with_gradients(ops.dropout_add_layer_norm, [place(X), place(DY)], place)
        same(whole(found), expected)


def second_order(mesh):
    def penalty(norm, x, w):
        (slope,) = torch.autograd.grad(norm(x, w).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w))

    def theirs(x, w):
        return F.rms_norm(x, w.shape, w, 1e-6)

    expected = penalty(theirs, X.clone().requires_grad_(), ROW.clone().requires_grad_())
    for axis in (0, 1):
        given = spread(X, mesh, [Shard(axis)]), spread(ROW, mesh, [Replicate()])
        same(whole(penalty(ops.rms_norm, *(a.requires_grad_() for a in given))), list(expected))


def plain_tensors(mesh):
    x, scale = spread(X, mesh, [Shard(0)]), torch.tensor(2.0).double().requires_grad_()
    ops.swiglu(x, scale).sum().full_tensor().backward()
    assert type(scale.grad) is torch.Tensor
    same(scale.grad, F.silu(X).sum())
    with pytest.raises(TypeError, match="`weight` is a plain tensor among DTensors"):
        ops.rms_norm(x, ROW)
    with implicit_replication():
        same(ops.swiglu(x, DY).full_tensor(), F.silu(X) * DY)


def bad_calls(mesh):
    x, first = spread(X, mesh, [Shard(0)]), DeviceMesh("cpu", [0])
    with pytest.raises(ValueError, match=r"do not broadcast.*\(7, 10\)"):
        ops.swiglu(x, x.t())
    alone = distribute_tensor(X, first, [Shard(0)])
    with pytest.raises(ValueError, match="different meshes"):
        ops.swiglu(x, alone)
    same(ops.relu(alone).to_local(), X.relu() if mesh.get_rank() == 0 else X.new_empty(0))


def in_place(mesh):
    x = spread(X, mesh, [Shard(0)])
    for placed in (Shard(0), Shard(1), Replicate()):
        out = spread(DY, mesh, [placed])
        saved = out.requires_grad_().square().sum()
        with torch.no_grad():
            assert ops.softmax(x, out=out) is out
        same(out.full_tensor(), X.softmax(-1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.backward()
    for placed in (Replicate(), Partial(), Shard(0)):
        w, dw = spread(ROW, mesh, [Replicate()]), spread(ROW, mesh, [placed])
        ops.bias_gelu_grad(x, w, x, out=(None, dw))
        same(dw.full_tensor(), ops.bias_gelu_grad(X, ROW, X)[1])
        same(ops.relu(w, out=dw).full_tensor(), ROW.relu())
    same(ops.softmax(x, axis=0, out=x).full_tensor(), X.softmax(0))
    p, m, v = (spread(X.abs(), mesh, [Shard(0)]) for _ in range(3))
    with pytest.raises(ValueError, match="`out` must match"):
        ops.adamw(p, x, m, v, 1, out=(p, m, v.float()))
    same(p.full_tensor(), X.abs())


def lists(mesh):
    xs = [spread(X, mesh, [placed]) for placed in (Shard(0), Shard(1))]
    ops.softmax.each(xs, out=xs)
    same(whole(xs), [X.softmax(-1)] * 2)
    for placed in (Shard(0), Partial()):  # the optimizer works on shards only in the first case
        ours, theirs = spread(X, mesh, [Shard(0)]), X.clone()
        ours.grad, theirs.grad = spread(DY, mesh, [placed]), DY
        AdamW([ours], lr=0.1).step(), torch.optim.AdamW([theirs], lr=0.1).step()
        same(ours.full_tensor(), theirs)


class Norm(nn.RMSNorm):
    def forward(self, x):
        return ops.rms_norm(x, self.weight, self.eps, backend="cpu")


def models(*parallelise):
    """One with opgen's norm and activation, spread as given, and a whole one with PyTorch's."""
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.RMSNorm(5, 1e-6), nn.Linear(5, 8), nn.GELU(), nn.Linear(8, 5))
    nn.init.normal_(theirs.double()[0].weight)
    ours = copy.deepcopy(theirs)
    ours[0].__class__, ours[2].forward = Norm, ops.gelu
    for each in parallelise:
        each(ours)
    return ours, theirs


def train(ours, theirs, batch, share):
    """The update is opgen's too, on the sharded parameters."""
    optimiser = torch.optim.AdamW(theirs.parameters(), lr=0.1)
    state = [(p, torch.zeros_like(p), torch.zeros_like(p)) for p in ours.parameters()]
    for step in (1, 2):
        theirs(batch).square().mean().backward()
        ours(share).square().mean().backward()
        same(whole(p.grad for p in ours.parameters()), [p.grad for p in theirs.parameters()])
        optimiser.step()
        with torch.no_grad():
            for p, m, v in state:
                ops.adamw(p, p.grad, m, v, step, lr=0.1, out=(p, m, v), backend="cpu")
        ours.zero_grad(), theirs.zero_grad()
    same(whole(ours.parameters()), list(theirs.parameters()), rtol=1e-8)


BATCH = torch.randn(4, 4, 5, dtype=torch.float64)


def split_sequence(mesh, model):
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "3": parallel.RowwiseParallel(),
    }
    parallel.parallelize_module(model, mesh, plan)


def data_parallel(mesh):
    """Wrapping waits for the other ranks, so all meet the empty kernel cache at once."""
    ours, theirs = models()
    share = BATCH.chunk(mesh.size())[mesh.get_rank()]
    train(nn.parallel.DistributedDataParallel(ours), theirs, BATCH, share)


def fsdp(mesh):
    ours, theirs = models(lambda m: fully_shard(m[0], mesh=mesh), partial(fully_shard, mesh=mesh))
    train(ours, theirs, BATCH, BATCH.chunk(mesh.size())[mesh.get_rank()])


def sequence_parallel(mesh):
    share = BATCH.chunk(mesh.size(), 1)[mesh.get_rank()]
    train(*models(partial(split_sequence, mesh)), BATCH, share)


def fsdp_over_sequence_parallel(mesh):
    grid = init_device_mesh("cpu", (mesh.size() // 2, 2), mesh_dim_names=("data", "model"))
    both = models(partial(split_sequence, grid["model"]), partial(fully_shard, mesh=grid["data"]))
    row, column = grid.get_coordinate()
    train(*both, BATCH, BATCH.chunk(grid.size(0))[row].chunk(2, 1)[column])


def compiled(mesh):
    """The second number makes it a symbol, and the third takes another branch."""

    def block(x, target, smoothing):
        return ops.cross_entropy(ops.dropout(x, seed=3)[0], target, label_smoothing=smoothing)

    function = torch.compile(block, fullgraph=True, backend="aot_eager")
    place = partial(spread, mesh=mesh, placements=[Shard(1)])
    for smoothing in (0.1, 0.2, 0.0):
        expected = with_gradients(partial(block, smoothing=smoothing), [X.clone(), TARGET])
        given = [place(X), place(TARGET)]
        same(whole(with_gradients(partial(function, smoothing=smoothing), given, place)), expected)


def compiled_for_another_length(mesh):
    """The first rank's shard has 4 rows of either table."""
    function = torch.compile(lambda *a: ops.embedding(*a), fullgraph=True, backend="aot_eager")
    ids = spread(IDS + 1, mesh, [Replicate()])
    for table in (X, torch.cat([X, DY[:1]])):
        expected = F.pad(table, (0, 0, 0, 1), value=torch.nan)[IDS + 1]
        same(function(ids, spread(table, mesh, [Shard(0)])).full_tensor(), expected)


CHECKS = [
    *(data_parallel, fsdp, sequence_parallel, fsdp_over_sequence_parallel, placements),
    *(two_dimensions, communication, half_sums, seeds, second_order, plain_tensors, bad_calls),
    *(lookups, in_place, lists, compiled, compiled_for_another_length),
]


def main(rank, ranks, folder, *names):
    store, limit = Path(folder, "store").as_uri(), datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store, limit, world_size=int(ranks), rank=int(rank))
    mesh = init_device_mesh("cpu", (int(ranks),))
    for check in CHECKS:
        if not names or check.__name__ in names:
            check(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
