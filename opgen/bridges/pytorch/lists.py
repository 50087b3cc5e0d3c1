"""`op.each` on tensors, where the dispatcher has not answered at once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opgen.bridges.pytorch import checks, private
from opgen.bridges.pytorch.tensors import new_seeds
from opgen.runtime.each import Items
from opgen.runtime.seeds import Seeds


def run(items: Items) -> list[Any]:
    """Each item's results."""
    function = items.function
    if (checked := checks.check_arguments(function, items.arguments)) is not items.arguments:
        items.arguments = list(checked)  # with numbers for attributes
        if found := items.together():
            return found
    given = [value for value in items.values() if isinstance(value, Tensor)]
    if any(map(checks.is_differentiated, given)):
        raise RuntimeError(
            f"{items.name} has no gradient, but an argument requires grad; "
            "call it under torch.no_grad(), or call the op on each item"
        )
    if private.transforming() or not checks.all_plain(given):
        return _copied(items) if items.out else items.one_by_one()
    count = len(function.graph.seeds)
    if not count or function.redraws or items.seed is not None or not _all_have_tensors(items):
        return _profiled(items, given)
    state = torch.get_rng_state()
    drawn = new_seeds(items.count, count)
    items.seeds = list(map(Seeds, drawn.tolist()))
    try:
        return _profiled(items, given)
    except Exception:
        torch.set_rng_state(state)
        raise


def _all_have_tensors(items: Items) -> bool:
    """An item that has none draws from opgen's generator, and not from PyTorch's."""
    return all(any(isinstance(value, Tensor) for value in call) for call in items.calls())


def _profiled(items: Items, given: list[Tensor]) -> list[Any]:
    """The profiler sees one call. While it is on, there are only direct routes."""
    if not private.profiling():
        return items.run()
    _targets(items)
    if not items.out and checks.is_autocasting(given):
        items.function = items.function.autocast
    items.direct = True
    with private.profiled(f"opgen::{items.name}"):
        return items.run()


def _targets(items: Items) -> list[Any]:
    found = [target for *_, out, _, _ in items.calls() for target in out or ()]
    for target in found:
        if isinstance(target, Tensor):
            checks.check_target(items.name, target)
    return found


def _copied(items: Items) -> list[Any]:
    """For tensors that may be written by other means than a kernel, and so cannot be rehearsed."""
    targets, width = _targets(items), len(items.out)
    given = [id(target) for target in targets if isinstance(target, Tensor)]
    if len(set(given)) < sum(target is not None for target in targets):
        raise ValueError(f"{items.name}: `out` must hold tensors, and none of them twice")
    items.out = []
    rows = items.one_by_one()
    if width == 1:
        return checks.deliver(items.name, rows, targets)
    found = checks.deliver(items.name, [made for row in rows for made in row], targets)
    return [found[at : at + width] for at in range(0, len(found), width)]
