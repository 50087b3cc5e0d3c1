"""Where arrays lie on a mesh. JAX's types say so, and a primitive's operands must agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec


def _whole(aval: Any) -> Any:
    return aval.sharding.update(spec=PartitionSpec())


def _is_sharded(aval: Any) -> bool:
    """Only an explicit axis of a mesh shows in a type. XLA gathers over the others by itself."""
    return any(aval.sharding.spec)


def agreeing(operands: Sequence[Any], avals: Sequence[Any]) -> Sequence[Any]:
    """Gathered over explicit axes, and inside `shard_map` all varying over the same ones."""
    if all(aval.sharding.mesh.empty for aval in avals):
        return operands
    varying = frozenset().union(*(aval.mat.varying for aval in avals))
    found = []
    for operand, aval in zip(operands, avals):
        if _is_sharded(aval):
            operand = jax.reshard(operand, _whole(aval))
        if missing := varying - aval.mat.varying:
            operand = jax.lax.pcast(operand, tuple(sorted(missing, key=str)), to="varying")
        found.append(operand)
    return found


def result_type(avals: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """From the types of operands that agree."""
    like = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=_whole(like))


def sharded_again(results: Sequence[Any], avals: Sequence[Any]) -> Sequence[Any]:
    """Each result is laid out like the first sharded operand of its shape."""
    layouts = {aval.shape: aval.sharding for aval in reversed(avals) if _is_sharded(aval)}
    return [jax.reshard(y, layouts[y.shape]) if y.shape in layouts else y for y in results]
