"""Traced PyTorch code as an operator, under torch.compile."""

import gc

from torch_support import F, Norm, assert_same, fuse, marks, randn, rotate, torch

import opgen

pytestmark = marks


def test_a_tensor_made_from_a_size_is_not_frozen_by_torch_compile():
    operator = opgen.to_torch(fuse(lambda x: x * torch.arange(x.shape[-1]).sum()))
    compiled = torch.compile(lambda x: operator(x), backend="aot_eager", dynamic=True)
    assert [compiled(torch.ones(n))[0] for n in (3, 4, 5)] == [3, 6, 10]


def test_work_on_a_closed_over_tensor_is_a_graph_break():
    norm = Norm(offset=True)
    operator = opgen.to_torch(fuse(norm))
    compiled = torch.compile(lambda h: operator(h), backend="aot_eager")
    assert_same(compiled, norm, randn(2, 16), parameters=[norm.weight])


def test_only_a_change_that_matters_recompiles():
    state, graphs = {"scale": 2.0, "step": 0}, []
    operator = opgen.to_torch(fuse(lambda x: x * state["scale"]))
    compiled = torch.compile(
        lambda x: operator(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for step in range(12):
        state.update(step=step, scale=2.0 if step < 10 else 7.5)
        assert compiled(torch.ones(2))[0] == state["scale"]
    assert len(graphs) == 2


def test_a_freed_operator_leaves_pytorchs_namespace_usable():
    operator = opgen.to_torch(fuse(lambda x: x * 2))
    name = operator.overloadpacket.__name__
    del operator
    gc.collect()
    assert getattr(torch.ops.opgen, name).default.name() == f"opgen::{name}"


def test_one_compiled_graph_serves_every_length():
    def f(x, w):
        return rotate(x.float()).softmax(-1) * F.silu(x) * w.unsqueeze(0) / x.var(-1, keepdim=True)

    graphs, operator = [], opgen.to_torch(opgen.fuse(f))
    compiled = torch.compile(
        lambda x, w: operator(x, w),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for length in (3, 5, 7):
        assert_same(compiled, f, randn(length, 8), randn(8))
    assert len(graphs) == 1
