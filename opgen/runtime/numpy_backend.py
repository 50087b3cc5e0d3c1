"""The `numpy` back end: runs the generated NumPy function."""

from __future__ import annotations

from typing import Any

import numpy as np

from opgen.ir import numpy_math
from opgen.ir.node import Kind, Node
from opgen.runtime.request import Request


def _argument(request: Request, node: Node, types: dict[Kind, Any]) -> Any:
    if node in request.arrays:
        return request.arrays[node].astype(types[node.kind], copy=False)
    if node in request.seeds:
        return request.seeds[node]
    call = request.call
    live = node in request.specialised.live
    value = call.value(node) if live else call.evaluate.or_none(node) if node.host else None
    # What a branch not taken would have read may be computed with all the same.
    return types[node.kind](value or 0 if not live else value) if node.kind.numeric else value


def run(request: Request) -> list[Any]:
    request.check_out(request.out)
    if request.rehearsal:
        return []
    real = np.dtype(request.specialised.real).type
    types = {Kind.REAL: real, Kind.INT: np.int64, Kind.BOOL: np.bool_}
    program = request.call.program
    results: list[Any] = []
    with np.errstate(all="ignore"):
        arguments = [_argument(request, node, types) for node in program.leaves]
        seen = list(request.arrays.values())
        for value, wanted in zip(
            request.code.numpy()(*arguments, real), request.specialised.outputs
        ):
            if wanted is None:
                results.append(None)
                continue
            shape, dtype = wanted
            value = np.asarray(value)
            shared = not value.flags.owndata or any(value is other for other in seen)
            if shared or value.shape != shape:
                value = np.broadcast_to(value, shape).copy(
                    order="K" if 0 not in value.strides else "C"
                )
            results.append(numpy_math.stored(value, dtype))
            seen.append(value)
    return deliver(results, request.out)


def deliver(results: list[Any], out: Any) -> list[Any]:
    """Copies fresh results into the arrays that the caller gave for them."""
    for at, target in enumerate(out):
        if target is not None and target is not results[at]:
            np.copyto(target, results[at])
            results[at] = target
    return results
