"""Tensors whose storage has been freed or shrunk, as sharded training leaves them."""

import pytest

import opgen
from opgen import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peers

VIEWS = {
    "whole": lambda t: t,
    "offset": lambda t: t[1:],
    "transposed": lambda t: t.T,
    "strided": lambda t: t[:, 1::2],
    "expanded": lambda t: t[-1].expand(5, 4),
    "0-d": lambda t: t[-1, -1],
}


def refused(name):
    return pytest.raises(RuntimeError, match=f"storage of `{name}` has been freed or shrunk")


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS)
def test_an_input_needs_its_last_byte(view, dtype):
    base = torch.ones(3, 4, dtype=dtype)
    x = VIEWS[view](base)
    for _ in range(2):  # the second takes the route that the first left
        assert ops.relu(x).equal(x)
    for size in (base.nbytes - 1, 0):
        x.untyped_storage().resize_(size)
        with refused("x"):
            ops.relu(x)


def test_what_is_left_of_a_storage_can_be_read():
    base = torch.ones(3, 4)
    kept, empty = base[:2, :3], base[2:, :0]
    base.untyped_storage().resize_(7 * 4)
    assert ops.relu(kept).equal(torch.ones(2, 3))
    assert ops.relu(freed(empty)).shape == (1, 0)


def test_out_saved_closed_over_and_attribute():
    x, weight = torch.ones(4, requires_grad=True), torch.ones(4)
    fused = opgen.fuse(lambda a: a * weight)
    y = fused(x)
    freed(weight)
    with refused("out"):
        ops.relu(x.detach(), out=weight)
    for call in (y.sum().backward, lambda: fused(x), lambda: torch.vmap(ops.relu)(weight)):
        with refused(r"\w+"):
            call()
    with refused("alpha"):
        ops.elu(x, freed(torch.ones(())))
