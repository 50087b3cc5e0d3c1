"""One of two ranks of data-parallel training: `python torch_workers.py RANK FOLDER`."""

import datetime
import sys
from pathlib import Path

import torch

from opgen import ops


class Model(torch.nn.Module):
    def __init__(self, gelu):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.gelu = torch.nn.Linear(6, 5), gelu

    def forward(self, x):
        return self.gelu(self.linear(x))


def data():
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(1))


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()


def main(rank, folder):
    torch.distributed.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(minutes=3),
    )
    model = Model(ops.gelu)
    # Wrapping waits for the other rank, so both meet the empty kernel cache at once.
    train(torch.nn.parallel.DistributedDataParallel(model), data()[rank::2])
    torch.save(model.state_dict(), folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
