"""Ops in the places where training puts them: loaders, several processes, a whole model."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from opgen import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = torch.testing.assert_close
pytestmark = pytest.mark.peers

HERE = Path(__file__).parent


class Augmented(torch.utils.data.Dataset):
    """Large enough for the kernels to use their threads."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return ops.dropout(torch.ones(1 << 20))


def test_forked_loader_workers_draw_their_own_reproducible_masks():
    def epoch():
        loader = torch.utils.data.DataLoader(
            Augmented(), None, num_workers=2, multiprocessing_context="fork", timeout=120
        )
        return list(loader)

    Augmented()[0]  # the parent's threads exist when it forks
    torch.manual_seed(0)
    first, second = epoch(), epoch()
    assert len({mask.numpy().tobytes() for _, mask in first + second}) == 8
    for y, mask in first:
        close(y, mask * 2.0)
    torch.manual_seed(0)
    close(epoch(), first)


def test_two_ranks_with_sharded_tensors_and_a_cold_cache(tmp_path):
    script, cache = HERE / "torch_ranks.py", tmp_path / "cache"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"OPGEN_CACHE_DIR": str(cache), "OPGEN_BACKEND": "numpy", "OMP_NUM_THREADS": "1"}
    environment = os.environ | settings | {"GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), "2", tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert list(cache.rglob("*.so"))


def test_the_transformer_example_follows_pytorchs_loss_curve(capsys):
    example = runpy.run_path(str(HERE.parents[1] / "examples" / "transformer_block.py"))
    ours, theirs = example["main"](["--steps", "20"])
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-5)
    assert ours.losses[-1] < ours.losses[0] / 2
    assert 0 < ours.saved_bytes < theirs.saved_bytes
    assert "MiB" in capsys.readouterr().out
