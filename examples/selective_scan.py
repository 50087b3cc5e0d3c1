"""Mamba's selective scan, from the opdef beside this file, with a derived gradient.

Run as a script, it compares the op and its eight gradients with a loop over time in PyTorch.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import opgen

selective_scan = opgen.load(Path(__file__).with_suffix(".yaml"))


def looped(*inputs: Tensor) -> Tensor:
    u, delta, a, b, c, d, z, delta_bias = inputs
    step = functional.softplus(delta + delta_bias[:, None])
    state, read = u.new_zeros(len(u), *a.shape), []
    for t in range(u.shape[-1]):
        now = step[:, :, t, None]
        state = (now * a).exp() * state + now * u[:, :, t, None] * b[:, None, :, t]
        read.append((state * c[:, None, :, t]).sum(-1))
    return (torch.stack(read, -1) + d[:, None] * u) * functional.silu(z)


def main(batch: int = 2, channels: int = 64, states: int = 16, time: int = 256) -> float:
    torch.manual_seed(0)
    u, delta, z, dy = torch.randn(4, batch, channels, time)
    b, c = torch.randn(2, batch, states, time)
    d, delta_bias = torch.randn(2, channels)
    a = -torch.rand(channels, states)
    inputs = [each.requires_grad_() for each in (u, delta, a, b, c, d, z, delta_bias)]

    ours, theirs = (
        [y.detach(), *torch.autograd.grad(y, inputs, dy)]
        for y in (selective_scan(*inputs, delta_softplus=True), looped(*inputs))
    )
    errors = [float((x - y).abs().max() / y.abs().max()) for x, y in zip(ours, theirs)]
    names = "y", "du", "ddelta", "dA", "dB", "dC", "dD", "dz", "ddelta_bias"
    for name, error in zip(names, errors):
        print(f"{name}: differs from the loop's by {error:.1e} of its largest element")
    return float(torch.tensor(errors).max())


if __name__ == "__main__":
    main()
