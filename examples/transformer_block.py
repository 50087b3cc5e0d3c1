"""Trains one transformer block twice, on opgen's ops and on PyTorch's, and compares the runs.

python examples/transformer_block.py [--steps 60] [--dropout 0.1]
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import opgen
from opgen import ops

VOCABULARY, WIDTH, HEADS, BATCH, LENGTH = 512, 128, 4, 16, 64
EPS = 1e-6

snake = opgen.loads("""
name: snake
doc: A periodic activation, with a learnt frequency for each feature.
inputs: [x, frequency]
outputs: [y]
forward: |
  y = x + sin(frequency * x) ** 2 / frequency
""")


class Layers(NamedTuple):
    """All that differs between the two runs."""

    activation: Callable[[Tensor, Tensor], Tensor]
    norm: Callable[[Tensor, Tensor], Tensor]
    dropout: Callable[[Tensor, float], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]


OPGEN = Layers(
    snake,
    lambda x, weight: ops.rms_norm(x, weight, EPS),
    lambda x, p: ops.dropout(x, p)[0],
    ops.cross_entropy,
)
PYTORCH = Layers(
    lambda x, frequency: x + torch.sin(frequency * x) ** 2 / frequency,
    lambda x, weight: functional.rms_norm(x, (WIDTH,), weight, EPS),
    functional.dropout,
    functional.cross_entropy,
)


class Model(nn.Module):
    def __init__(self, layers: Layers, dropout: float) -> None:
        super().__init__()
        self.layers, self.dropout = layers, dropout
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.frequency = nn.Parameter(torch.ones(4 * WIDTH))
        self.gains = nn.ParameterList([torch.ones(WIDTH) for _ in range(3)])

    def drop(self, x: Tensor) -> Tensor:
        return self.layers.dropout(x, self.dropout) if self.dropout else x

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        activation, norm, _, loss = self.layers
        x = self.embed(tokens[:, :-1])
        qkv = self.qkv(norm(x, self.gains[0])).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        x = x + self.drop(self.mix(attended.transpose(1, 2).flatten(2)))
        x = x + self.drop(self.down(activation(self.up(norm(x, self.gains[1])), self.frequency)))
        return loss(self.head(norm(x, self.gains[2])).flatten(0, 1), tokens[:, 1:].flatten())


def batch(step: int) -> Tensor:
    """Sequences that count in sevens from a random start."""
    start = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (start + 7 * torch.arange(LENGTH + 1)) % VOCABULARY


def saved_bytes(model: Model) -> int:
    """The memory that autograd keeps for one backward pass, besides the parameters."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(batch(0)).backward()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storages.values())


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float  # of the fastest step
    saved_bytes: int


def train(layers: Layers, steps: int, dropout: float = 0.0) -> Run:
    torch.manual_seed(0)
    model = Model(layers, dropout)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses, seconds = [], []
    for step in range(steps):
        tokens, start = batch(step), time.perf_counter()
        optimiser.zero_grad()
        loss = model(tokens)
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return Run(losses, min(seconds), saved_bytes(model))


def main(arguments: list[str] | None = None) -> tuple[Run, Run]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--dropout", type=float, default=0.0)
    options = parser.parse_args(arguments)
    ours, theirs = (train(layers, options.steps, options.dropout) for layers in (OPGEN, PYTORCH))
    print(f"{'':8}{'first loss':>12}{'last loss':>12}{'best step':>12}{'saved':>12}")
    for name, run in (("opgen", ours), ("PyTorch", theirs)):
        print(
            f"{name:8}{run.losses[0]:12.5f}{run.losses[-1]:12.5f}"
            f"{run.step_seconds * 1e3:9.1f} ms{run.saved_bytes / 2**20:8.1f} MiB"
        )
    gap = max(abs(a - b) for a, b in zip(ours.losses, theirs.losses))
    print(f"The loss curves differ by at most {gap:.1e}.")
    return ours, theirs


if __name__ == "__main__":
    main()
