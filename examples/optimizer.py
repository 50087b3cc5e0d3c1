"""AdamW as a `torch.optim.Optimizer`, whose step is one call of `op.each`.

It takes the place of `torch.optim.AdamW`, and each loads the other's `state_dict`. Run as a script,
it fits a small network with both, on the device that its argument names.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opgen import ops


class AdamW(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not (min(lr, eps, weight_decay, *betas) >= 0 and max(betas) < 1):
            raise ValueError("lr, eps and weight_decay must not be negative, and betas in [0, 1)")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here. PyTorch counts steps in tensors, and also loads ints."""
        super().__setstate__(state)
        for each in filter(None, self.state.values()):
            each["step"] = int(each["step"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update()
        return loss

    # Compiled, it would lose its shared launches, and would recompile for each step count.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _update(self) -> None:
        if any(group.get("amsgrad") or group.get("maximize") for group in self.param_groups):
            raise ValueError("this AdamW has neither amsgrad nor maximize")
        for group in self.param_groups:
            # Items share their attributes, and a parameter that has missed a step lags behind.
            by_step = defaultdict(list)
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if not (state := self.state[param]):
                    zeros = torch.zeros_like(param)
                    state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
                tensors = [param, grad, state["exp_avg"], state["exp_avg_sq"]]
                # The rule is pointwise, so DTensors that are cut alike need only this rank's part.
                if hasattr(param, "placements") and len({t.placements for t in tensors}) == 1:
                    tensors = [t.to_local() for t in tensors]
                by_step[state["step"] + 1].append((state, *tensors))
            for step, rows in by_step.items():
                states, params, grads, *moments = zip(*rows)
                # A 0-d tensor serves as a number on the CPU only, and `lr` may be on a GPU.
                numbers = float(group["lr"]), *group["betas"], group["eps"], group["weight_decay"]
                ops.adamw.each(params, grads, *moments, step, *numbers, out=(params, *moments))
                for state in states:
                    state["step"] = step


def fit(make: Callable[..., torch.optim.Optimizer], device: str) -> float:
    torch.manual_seed(0)
    layers = torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    model = torch.nn.Sequential(*layers).to(device)
    x = torch.linspace(-3, 3, 64, device=device)[:, None]
    optimizer = make(model.parameters(), lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        optimizer.zero_grad()
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
    return float(loss.item())


if __name__ == "__main__":
    for name, make in (("opgen", AdamW), ("PyTorch", torch.optim.AdamW)):
        print(f"{name}: last loss {fit(make, sys.argv[1] if sys.argv[1:] else 'cpu'):.6f}")
