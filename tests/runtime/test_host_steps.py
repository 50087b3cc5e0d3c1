"""The executor's steps give the bits that Python's evaluation of the same host nodes gives."""

import itertools
import math
from array import array

import numpy as np
import pytest

from opgen.ir import build, dtypes, meta
from opgen.ir.evaluate import Evaluator
from opgen.ir.graph import Graph, Output
from opgen.ir.node import Kind
from opgen.ir.primitives import PRIMITIVES, Typing
from opgen.plan.call import Call, to_word
from opgen.plan.encoding import pack
from opgen.plan.host import INSTRUCTIONS, HostProgram
from opgen.plan.program import Program
from opgen.runtime.native import loader

pytestmark = pytest.mark.skipif(not loader._extension_recipe(), reason="needs Python.h")

_EDGES = [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 0.1, 5e-324, 1e-310, 1e300, 710.0, 2.0**63, math.inf]
_EDGES += [65504.0, 65519.99, 65520.0, 2.0**-25, 1 + 2.0**-8 + 2.0**-40, 3.4028235677973366e38]
EDGES = {
    Kind.REAL: [*_EDGES, *(-each for each in _EDGES), math.nan],
    Kind.INT: [0, 1, -1, 2, -2, 3, 7, -7, 255, -129, 2**53 + 1, 2**63 - 1, -(2**63)],
    Kind.BOOL: [False, True],
}


def samples(kinds):
    rng = np.random.default_rng(0)
    draw = {
        Kind.REAL: lambda: float(
            rng.standard_normal() * 10.0 ** rng.choice([-42, -7, 0, 0, 0, 2, 5])
        ),
        Kind.INT: lambda: int(rng.integers(-(2**63), 2**63) >> rng.integers(64)),
        Kind.BOOL: lambda: bool(rng.integers(2)),
    }
    edges = list(itertools.product(*(EDGES[kind] for kind in kinds)))
    yield from edges[:: 1 + len(edges) // 2000]
    yield from ([draw[kind]() for kind in kinds] for _ in range(400))


def check(make, *kinds, real="float64"):
    """Make the steps for one set of numbers, and then run them on many others."""
    attributes = tuple(meta.attribute(f"a{at}", kind) for at, kind in enumerate(kinds))
    node = make(*attributes)
    graph = Graph("test", attributes, (), (Output("y", node),), (), {})
    call = Call("test", Program(graph, "test"), [EDGES[kind][1] for kind in kinds])
    host = HostProgram(call, 0, [node], real)
    assert INSTRUCTIONS["guard"] not in (step[0] for step in host.steps)
    steps = [word for step in host.steps for word in step]
    plan = pack([0, 0, len(kinds), len(host.steps), 0, False, *steps])
    dtype = {Kind.REAL: real}.get(node.kind, "int64")
    for numbers in samples(kinds):
        slots = array("Q", [*map(to_word, numbers), *[0] * len(host.steps)])
        assert loader.extension().evaluate(plan, slots)
        found = np.uint64([slots[host.values[node]]]).view(dtype)[0]
        with np.errstate(over="ignore"):
            expected = np.array(Evaluator(dict(zip(attributes, numbers)))(node), dtype)
        same = found.tobytes() == expected.tobytes() or (np.isnan(found) and np.isnan(expected))
        assert same, f"{numbers}: {found!r} is not {expected!r}"


def kinds_of(row):
    if row.name == "where":
        return [(Kind.BOOL, kind, kind) for kind in EDGES]
    kinds = [Kind.REAL] if row.typing in (Typing.REAL, Typing.PREDICATE) else [Kind.INT, Kind.REAL]
    if row.typing is Typing.AS_GIVEN:
        kinds = [Kind.BOOL if row.name.startswith("logical") else Kind.INT]
    return [(kind,) * len(row.derivatives) for kind in kinds]


@pytest.mark.parametrize("name", PRIMITIVES)
def test_every_primitive(name):
    for kinds in kinds_of(PRIMITIVES[name]):
        check(lambda *args: build.apply(name, *args), *kinds)


@pytest.mark.parametrize("dtype", dtypes.KINDS)
@pytest.mark.parametrize("kind", EDGES)
def test_every_conversion(kind, dtype):
    check(lambda value: build.store_as(value, dtypes.KINDS[dtype], meta.dtype(dtype)), kind)


@pytest.mark.parametrize("rounding", ["up", "down", "exact"])
def test_thresholds_of_draws(rounding):
    check(lambda p: meta.host("threshold", Kind.REAL, p, param=rounding), Kind.REAL)


def test_choices_and_the_arguments_of_float32_kernels():
    def make(a, n):
        return build.select(build.formula("a > n", a=a, n=n), build.formula("a / n", a=a, n=n), n)

    check(make, Kind.REAL, Kind.INT, real="float32")
