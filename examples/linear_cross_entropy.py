"""A language model's last linear layer and its loss, which never hold all the logits.

PyTorch does the matrix products, a chunk of tokens at a time. The loss is a sum over tokens, so a
chunk's gradient is known as soon as its logits are, and opgen writes it over them. Run as a script,
it compares the loss and both gradients with those of the plain layer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from opgen import ops


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, target: Tensor, chunk: int, keys: dict[str, Any]
    ) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        dx = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        dweight = torch.zeros_like(weight, dtype=wide) if ctx.needs_input_grad[1] else None
        total, room = x.new_zeros((), dtype=wide), x.new_empty(min(chunk, len(x)), len(weight))
        for start in range(0, len(x), chunk):
            rows = slice(start, start + chunk)
            logits = torch.mm(x[rows], weight.T, out=room[: len(x[rows])])
            total += ops.cross_entropy(logits, target[rows], **keys).sum(dtype=wide)
            if dx is not None or dweight is not None:
                ops.cross_entropy_grad(logits, target[rows], None, 1.0, **keys, out=logits)
            if dx is not None:
                torch.mm(logits, weight, out=dx[rows])
            if dweight is not None:
                dweight.addmm_(logits.T.to(wide), x[rows].to(wide))
        count = (target != keys["ignore_index"]).sum()
        ctx.save_for_backward(dx, dweight, count)
        return total.div_(count)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        *sums, count = ctx.saved_tensors
        share = dloss / count.clamp_min(1)
        return *(None if each is None else each * share for each in sums), None, None, None


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    chunk: int = 256,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The mean cross-entropy of `x @ weight.T`, in at least float32. x is (..., width)."""
    if chunk < 1 or x.shape[:-1] != target.shape:
        raise ValueError("chunk must be positive, and each row of x needs one target")
    if not torch.is_grad_enabled():
        x, weight = x.detach(), weight.detach()
    keys = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "reduction": "none"}
    apply: Any = _InChunks.apply
    loss: Tensor = apply(x.reshape(-1, x.shape[-1]), weight, target.reshape(-1), chunk, keys)
    return loss


def main(tokens: int = 2048, width: int = 128, words: int = 32000, chunk: int = 256) -> None:
    torch.manual_seed(0)
    x = torch.randn(tokens, width, requires_grad=True)
    weight = (torch.randn(words, width) * width**-0.5).requires_grad_()
    target = torch.randint(words, (tokens,))
    ours, theirs = (
        [loss.detach(), *torch.autograd.grad(loss, (x, weight))]
        for loss in (
            linear_cross_entropy(x, weight, target, chunk),
            functional.cross_entropy(x @ weight.T, target),
        )
    )
    for name, a, b in zip(("loss", "dx", "dweight"), ours, theirs):
        print(
            f"{name}: differs by {(a - b).abs().max() / b.abs().max():.1e} of its largest element"
        )
    print(f"logits held: {chunk * words / 2**18:.0f} MiB of {tokens * words / 2**18:.0f} MiB")


if __name__ == "__main__":
    main()
