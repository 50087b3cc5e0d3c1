"""Each row of the table of structural ops agrees with its own NumPy spelling."""

import inspect

import numpy as np
import pytest
from indexing_cases import CASES
from language_support import close, function_of, random, same

from opgen.ir import build, meta
from opgen.ir.batch import Batcher, batch_shape, sample_shape
from opgen.ir.evaluate import ArrayType, Evaluator
from opgen.ir.index_maps import Counted, Joined, Permuted, Reduced, Repeated, Sliced
from opgen.ir.meta import FALSE, TRUE
from opgen.ir.node import Kind
from opgen.ir.rewrite import Rewriter
from opgen.ir.shapes import Dim
from opgen.ir.structural import (
    STRUCTURAL,
    Broadcast,
    Concat,
    Index,
    Piece,
    Rearrange,
    Reduce,
    Role,
    SumTo,
    Uniform,
    structure,
)

SHAPES = {"x": (2, 6, 3), "a": (2, 2, 3), "b": (2, 4, 3), "c": (2, 2, 3), "column": (6, 1)}
INPUTS = {build.array_input(name, Kind.REAL): shape for name, shape in SHAPES.items()}
DATA = {node: random(*shape, seed=at) for at, (node, shape) in enumerate(INPUTS.items())}
X, A, B, C, COLUMN = INPUTS
SEED = meta.attribute("seed", Kind.SEED)
AXIS = meta.literal((-2,), Kind.AXES)

EXAMPLES = {
    "broadcast": Broadcast(COLUMN, X.shape),
    "sum_to": SumTo(X, COLUMN.shape),
    **{how: Reduce(X, meta.literal((-3, -1), Kind.AXES), how) for how in ("sum", "max", "min")},
    "transposed": Rearrange(X, meta.literal((2, None, 0, 1), Kind.ORDER)),
    "squeezed": Rearrange(COLUMN, meta.literal((0,), Kind.ORDER)),
    "piece": Piece(X, AXIS, FALSE, (A.shape, B.shape), 1),
    "interleaved piece": Piece(X, AXIS, TRUE, (A.shape,) * 3, 1),
    "concat": Concat(AXIS, FALSE, (A, B)),
    "interleaved concat": Concat(AXIS, TRUE, (A, C)),
    "index": Index(X.shape, AXIS),
    "uniform": Uniform(SEED, X.shape, 1),
}


def examples(wanted=lambda op: True):
    chosen = {name: op for name, op in EXAMPLES.items() if wanted(op)}
    return pytest.mark.parametrize("op", chosen.values(), ids=chosen)


def evaluator(data):
    types = {node: ArrayType(tuple(map(Dim, x.shape)), "float64") for node, x in data.items()}
    return Evaluator({**types, SEED: 7})


def run(node, data):
    """By the NumPy spellings alone."""
    if node in data:
        return data[node]
    if node.host:
        return evaluator(data)(node)
    op = structure(node)
    real = {"real": np.float64} if op.role is Role.SOURCE and node.kind is Kind.REAL else {}
    return op.numpy()(*(run(arg, data) for arg in node.args), **real)


def test_every_row_is_complete_and_has_an_example():
    """Those that index or scan have theirs in the formulas of indexing_cases.py."""
    functions = [
        function_of(each) for case in CASES.values() for each in (case.op(), case.op().grad)
    ]
    written = {node.op for function in functions for node in function.program.nodes}
    assert {op.name for op in EXAMPLES.values()} | written >= STRUCTURAL.keys()
    for row in STRUCTURAL.values():
        assert not inspect.isabstract(row) and isinstance(row.role, Role)


@examples()
def test_a_node_reads_back_with_its_operands_and_shape(op):
    node = op.node()
    assert structure(node) == op and build.make(op) is node
    assert list(op.values()) == [arg for arg in node.args if not arg.host]
    assert run(node, DATA).shape == evaluator(DATA)(node.shape)


@examples(lambda op: op.linear_values())
def test_the_transpose_is_the_adjoint(op):
    results = op.siblings() or [op.node()]
    cotangents = {
        build.array_input(f"g{at}", Kind.REAL): random(*run(result, DATA).shape, seed=10 + at)
        for at, result in enumerate(results)
    }
    forward = sum(np.sum(run(y, DATA) * g) for y, g in zip(results, cotangents.values()))
    backward = sum(
        np.sum(DATA[x] * run(op.transpose(list(cotangents), at).node(), DATA | cotangents))
        for at, x in enumerate(op.values())
    )
    close(backward, forward)


@examples(lambda op: op.values())
def test_the_batched_form_is_the_op_on_each_sample(op):
    samples = [{node: random(*x.shape, seed=at) for node, x in DATA.items()} for at in range(5)]
    data = {node: np.stack([sample[node] for sample in samples], -1) for node in DATA}
    slots = {x: build.slot(x.param[0], x.kind, sample_shape(x), x.dtype) for x in DATA}
    batcher = Batcher({slot: x for x, slot in slots.items()}, batch_shape([X]), ())
    batched = batcher(Rewriter(slots)(op.node()))
    close(run(batched, data), np.stack([run(op.node(), sample) for sample in samples], -1))


@examples()
def test_the_index_map_finds_the_same_elements(op):
    result, sources = run(op.node(), DATA), [DATA[value] for value in op.values()]

    def taken(whole, part, like):
        return np.take(whole, part.start + part.step * np.arange(like.shape[part.axis]), part.axis)

    match op.index_map(evaluator(DATA)):
        case Counted(strides):
            numbers = np.tensordot(strides, np.indices(result.shape), 1)
            line = build.array_input("line", Kind.REAL)
            counter = Rewriter({X: line, AXIS: meta.literal((-1,), Kind.AXES)})(op.node())
            same(result, run(counter, {line: np.empty(result.size)})[numbers])
        case Repeated():
            same(result, np.broadcast_to(sources[0], result.shape))
        case Permuted(order):
            for index in np.ndindex(result.shape):
                positions = dict(zip(order, index))
                origin = tuple(positions.get(axis, 0) for axis in range(sources[0].ndim))
                assert result[index] == sources[0][origin]
        case Sliced() as part:
            same(result, taken(sources[0], part, result))
        case Joined(slices):
            for part, source in zip(slices, sources, strict=True):
                same(taken(result, part, source), source)
        case Reduced(how, over):
            close(result, getattr(np, how)(sources[0], over).reshape(result.shape))
        case other:
            pytest.fail(f"nothing here follows {other}")
