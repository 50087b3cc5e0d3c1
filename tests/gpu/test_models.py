"""DTensors on one GPU, and the example of SmolLM2."""

import pytest

from opgen import ops

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch(open_library):
    return open_library("torch").module


@pytest.fixture
def mesh(torch, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0
    )
    yield torch.distributed.init_device_mesh("cuda", (1,))
    torch.distributed.destroy_process_group()


def test_rounds_and_seeds_of_dtensors(torch, mesh):
    from torch.distributed.tensor import DTensor, Shard

    def results(x):
        torch.manual_seed(1)
        y = ops.softmax(ops.dropout(x.requires_grad_())[0])
        return y, *torch.autograd.grad(y, x, y)

    x = torch.randn(37, 260)
    expected = results(x.double())
    for axis in (0, 1):
        found = results(DTensor.from_local(x.to("cuda"), mesh, [Shard(axis)]))
        found = tuple(each.full_tensor().cpu() for each in found)
        torch.testing.assert_close(found, tuple(each.float() for each in expected))


def test_smollm2_has_the_stock_loss_and_gradients(torch, monkeypatch):
    pytest.importorskip("transformers")
    from examples import smollm2

    monkeypatch.setitem(smollm2.CONFIG, "num_hidden_layers", 2)
    stock = smollm2.load("cuda", random=True)
    tokens = torch.randint(3, 1000, (2, 64), device="cuda")
    loss, gradients = smollm2.differences(smollm2.swapped(stock), stock, tokens)
    assert loss < 1e-5 and gradients < 1e-4
