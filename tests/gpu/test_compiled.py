"""Plain ops in compiled and exported code, on CUDA tensors."""

import pytest

import opgen
from opgen import ops

pytestmark = pytest.mark.gpu

redrawn = opgen.loads("{inputs: [x], outputs: [y], forward: 'y = where(uniform() < 0.5, x, 0)'}")


@pytest.fixture
def torch(open_library):
    module = open_library("torch").module
    module.compiler.reset()
    return module


@pytest.mark.parametrize("drop", [lambda x: ops.dropout(x, p=0.5)[0] / 2, redrawn])
def test_each_replay_draws_a_new_mask_and_its_backward_has_it(torch, drop):
    """`dropout` saves its mask, and `redrawn` its seed. Replays begin with the third call."""
    function = torch.compile(
        lambda x: drop(ops.relu(x * 2)) * 3, fullgraph=True, mode="reduce-overhead"
    )
    x, masks = torch.ones(4096, device="cuda", requires_grad=True), set()
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        y = function(x)
        values = y.detach().cpu()
        (gradient,) = torch.autograd.grad(y.sum(), x)
        assert set(values.tolist()) == {0, 6} and torch.equal(gradient.cpu(), values)
        masks.add(tuple(values.tolist()))
    assert len(masks) == 6


def test_a_replay_reads_a_changing_float_and_a_closed_over_tensor(torch):
    x, weight = torch.randn(2, 256, device="cuda")
    fused = opgen.fuse(lambda x: x * weight)
    function = torch.compile(
        lambda x, alpha: ops.elu(fused(x + 1), alpha=alpha) * 2,
        fullgraph=True,
        mode="reduce-overhead",
    )
    for step in range(1, 13):
        weight += 0.125
        expected = torch.nn.functional.elu((x + 1) * weight, step / 8) * 2
        torch.testing.assert_close(function(x, step / 8), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(torch, tmp_path, strict):
    class Module(torch.nn.Module):
        def forward(self, x):
            return ops.softmax(ops.gelu(x)) + 1

    shapes, x = {"x": {0: torch.export.Dim("rows")}}, torch.randn(5, 33, device="cuda")
    program = torch.export.export(Module(), (x,), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    x = torch.randn(9, 33, device="cuda", requires_grad=True)
    found, expected = loaded(x), torch.nn.functional.gelu(x).softmax(-1) + 1
    torch.testing.assert_close(found, expected)
    dy = torch.randn_like(x)
    torch.testing.assert_close(*(torch.autograd.grad(each, x, dy) for each in (found, expected)))
