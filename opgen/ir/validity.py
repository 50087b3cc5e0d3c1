"""Whether a structural op's operands have the shapes that keep a kernel inside its arrays.

That is true by construction of the graphs that opgen makes. A stored graph, and any graph that is
derived from one, may hold whatever its rows said.
"""

from __future__ import annotations

import math

from opgen.ir import shapes
from opgen.ir.evaluate import Evaluator
from opgen.ir.indexing import Embed, Regroup, TopK
from opgen.ir.node import Node
from opgen.ir.scans import Sequential
from opgen.ir.shapes import Shape, ShapeError
from opgen.ir.sizes import is_one, most
from opgen.ir.structural import Broadcast, Index, Piece, Rearrange, Reduce, Structural, structure

MOST_ELEMENTS = 2**60  # so that an offset in bytes fits an int64


def check(node: Node, evaluate: Evaluator) -> None:
    """Evaluates an array node's shape, and raises ShapeError if its operands do not fit that."""
    op = structure(node)
    if op and not (_has_its_axes(op, evaluate) and _fits(op, evaluate)):
        raise ShapeError(f"the shapes of a `{node.op}` disagree")
    shape = evaluate(node.shape)
    if any(n < 0 for n in shape) or math.prod(most(n, 1) for n in shape) >= MOST_ELEMENTS:
        raise ShapeError(f"no array can have shape {shape}")


def _has_its_axes(op: Structural, evaluate: Evaluator) -> bool:
    named = getattr(op, "axis", None) or getattr(op, "axes", None)
    if named is None:
        return True
    along, shape = (
        evaluate(named),
        op.shape() if isinstance(op, Sequential | Index) else op.values()[0].shape,
    )
    if type(along) is not tuple or not (len(along) == 1 or isinstance(op, Reduce | Index)):
        return False
    return len(set(along).intersection(range(-len(evaluate(shape)), 0))) == len(along)


def _merges_to(longer: Shape, minor: shapes.Axes, shorter: Shape) -> bool:
    if -minor[0] >= len(longer):
        return False
    merged = shapes.flattened(longer, minor)
    return merged == shorter and shapes.fits(merged, shorter)  # which joins their axes


def _fits(op: Structural, evaluate: Evaluator) -> bool:
    match op:
        case Broadcast(source, target):
            return shapes.fits(evaluate(source.shape), evaluate(target))
        case Piece(source, axis, interleaved, pieces):
            whole = shapes.concat_shape(*map(evaluate, (axis, interleaved, *pieces)))
            return whole == tuple(evaluate(source.shape))
        case Rearrange(source, order):
            shape, taken = evaluate(source.shape), [at for at in evaluate(order) if at is not None]
            kept = sorted({*taken, *(at for at, size in enumerate(shape) if not is_one(size))})
            moved = shapes.rearranged(shape, evaluate(order))
            fine = kept == sorted(taken) and min(taken, default=0) >= 0
            return fine and shapes.fits(moved, evaluate(op.shape()))
        case Embed(source, axis, start, stop, step, target):
            shape = evaluate(source.shape)
            if len(shape) != len(evaluate(target)):
                return False
            part = shapes.sliced(*map(evaluate, (target, axis, start, stop, step)))
            return shape == part and shapes.fits(shape, part)
        case Regroup(source, axis, target):
            shorter, longer = sorted(map(evaluate, (source.shape, target)), key=len)
            return _merges_to(longer, evaluate(axis), shorter)
        case TopK(source, axis, _):
            (at,) = evaluate(axis)
            return bool(evaluate(op.shape())[at] <= evaluate(source.shape)[at])
    return True
