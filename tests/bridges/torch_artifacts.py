"""The model that test_torch_export.py exports, and the second process that it starts.

`FROZEN` is `export(Model(), strict=False)` as torch 2.10 saved it, less its stack traces.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.testing import assert_close

FROZEN = Path(__file__).parent / "data" / "exported_1.pt2"
# The backward is not the derivative, so a gradient shows whether the written one has travelled.
OPDEF = """
name: stair
inputs: [x]
outputs: [y]
attrs: {step: {type: float, default: 1}}
require: [step > 0]
forward: y = floor(x / step) * step
backward: dx = %s * dy
"""
WEIGHT = torch.linspace(-1, 2, 8)
# The first rows of the mask for seed 7.
MASK = torch.tensor([[1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 1, 1]])


class Model(torch.nn.Module):
    def __init__(self, slope=3):
        import opgen

        super().__init__()
        self.weight = torch.nn.Parameter(WEIGHT.clone())
        self.stair = opgen.loads(OPDEF % slope)
        self.fused = opgen.fuse(lambda x, gain: self.stair(x, step=0.5) * self.weight * gain)

    def forward(self, x):
        from opgen import ops

        hidden = ops.glu(ops.rms_norm(self.fused(x, 1.5) + self.stair(x), self.weight, eps=0.01))
        return hidden, ops.dropout(hidden, p=0.5, seed=7)[1], ops.dropout(hidden + 9, p=0.25)[0]


def export(model, strict):
    shapes = {"x": {0: torch.export.Dim("rows", min=2)}}
    return torch.export.export(model, (torch.ones(5, 8),), dynamic_shapes=shapes, strict=strict)


def check(model, slope=3, differentiable=True):
    def stair(x, step):
        return (x / step).floor().detach() * step + slope * (x - x.detach())

    for rows in (3, 64):
        x, weight = torch.randn(rows, 8, requires_grad=True), WEIGHT.clone().requires_grad_()
        hidden, mask, dropped = model(x)
        inner = stair(x, 0.5) * weight * 1.5 + stair(x, 1)
        expected = F.glu(F.rms_norm(inner, (8,), weight, 0.01))
        assert_close(hidden, expected)
        assert_close(mask[:3], MASK.bool())
        assert_close(dropped, (dropped != 0) * (expected + 9) / 0.75)
        if differentiable:
            found = torch.autograd.grad(hidden.sum(), [x, *model.parameters()])
            wanted = torch.autograd.grad(expected.sum(), [x, weight])
            assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert not torch.equal(dropped, model(x)[2])


def cache_hits(slope):
    """AOTAutograd's, and Inductor's for the forward and the backward."""
    from torch._dynamo.utils import counters

    counters.clear()
    torch.compiler.reset()
    check(torch.compile(Model(slope), fullgraph=True, dynamic=True), slope)
    return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]


def main(folder, slope, threads):
    import opgen.torch  # noqa: F401

    torch.set_num_threads(int(threads))
    for path in Path(folder, "plain.pt2"), Path(folder, "strict.pt2"), FROZEN:
        check(torch.export.load(path).module())
    check(torch._inductor.aoti_load_package(f"{folder}/compiled.pt2"), differentiable=False)
    assert "opgen.ops" not in sys.modules
    assert cache_hits(float(slope)) == (1, 2)
    assert cache_hits(float(slope) + 1)[0] == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
