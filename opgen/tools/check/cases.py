"""Which calls to make: attribute values, shapes, dtypes and memory layouts."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.ir.node import Kind, Node, ancestors
from opgen.language.definition import Attribute
from opgen.tools.check.precise import Array
from opgen.tools.check.subject import Subject
from opgen.tools.samples import Shape, Shapes

Attrs = dict[str, Any]

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_COMBINATIONS = 24  # of several attributes changed at once
_LEADING = (3, 5, 2, 1, 2, 1, 1)  # distinct, so that a wrong axis is a wrong shape


def _shifted(x: Array) -> Array:
    """One element past an aligned address, which rules out aligned vector loads."""
    view = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    view[...] = x
    return view


LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "contiguous": np.copy,
    "strided": lambda x: np.repeat(x[..., ::-1], 2, axis=-1)[..., ::-2] if x.ndim else x.copy(),
    "transposed": lambda x: np.array(x, order="F"),
    "offset": _shifted,
    "padded": lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]] if x.ndim else x.copy(),
}


class Case(NamedTuple):
    """A call, but for its values. An input without a shape is absent."""

    attrs: Attrs
    shapes: Shapes
    dtype: str = "float32"
    layout: str = "contiguous"
    other_dtype: str | None = None  # of the floats after the first input, or else of the indices
    scalars: bool = False  # 0-d inputs after the first are Python numbers


def _thresholds(subject: Subject, attr: Attribute) -> list[float]:
    """Values on both sides of each constant that a formula compares the attribute with."""
    operation = subject.operation
    graphs = [operation.forward, *([operation.backward.graph] if operation.differentiable else [])]
    readers: set[Node] = {operation.attrs[attr.name]}
    found = []
    for node in ancestors(output.value for graph in graphs for output in graph.outputs):
        if node.host and node.kind.numeric and readers.intersection(node.args):
            readers.add(node)
            if node.op in _COMPARISONS:
                constants = [arg.param for arg in node.args if arg.op == "const"]
                found += [c + step for c in constants if abs(c) < 2**31 for step in (0, 1, -1)]
    return found


def _values(subject: Subject, attr: Attribute) -> list[Any]:
    found = [subject.sampler.defaults.get(attr.name), *subject.sampler.values(attr)]
    if attr.type in ("float", "int") and attr.name not in subject.definition.samples.attrs:
        found += map(float if attr.type == "float" else int, _thresholds(subject, attr))
    return list(dict.fromkeys(found))


def attribute_sets(subject: Subject) -> list[Attrs]:
    """The defaults, then each attribute changed alone, then several changed together."""
    sampler = subject.sampler
    defaults = sampler.defaults
    options = {
        attr.name: [
            value
            for value in _values(subject, attr)
            if sampler.attributes_allowed(defaults | {attr.name: value})
        ]
        for attr in sampler.attrs
    }
    found = [defaults, *(defaults | {name: v} for name, values in options.items() for v in values)]
    for name, spellings in subject.operation.respelt.items():
        rest = {key: value for key, value in defaults.items() if key != name}
        for attr in (each for each in subject.definition.attrs if each.name in spellings):
            tried = (rest | {attr.name: value} for value in reversed(sampler.values(attr)[1:5]))
            found += itertools.islice(filter(sampler.attributes_allowed, tried), 1)
    found += filter(sampler.attributes_allowed, _pairs(options))
    return list({repr(attrs): attrs for attrs in found}.values())


def _pairs(options: Mapping[str, Sequence[Any]]) -> Iterator[Attrs]:
    """Combinations, chosen greedily so that each two values meet in one."""
    rng = random.Random(0)
    pool = [{name: rng.choice(values) for name, values in options.items()} for _ in range(400)]
    meetings = [set(itertools.combinations(attrs.items(), 2)) for attrs in pool]
    for _ in range(_COMBINATIONS):
        best = max(range(len(pool)), key=lambda at: len(meetings[at]))
        if not (met := meetings[best]):
            return
        yield pool[best]
        meetings = [each - met for each in meetings]


def fitted(subject: Subject, attrs: Attrs, row: int, rows: int = 3, rank: int = 2) -> Shapes | None:
    """Shapes with about this row length, and the first rank from `rank` on that the op accepts."""
    ranks = [*range(rank, len(_LEADING) + 2), *range(rank - 1, 0, -1)]
    lengths = dict.fromkeys((row, row + row % 2, -(-row // 12) * 12))  # a split needs a multiple
    firsts = [(*(rows, *_LEADING[1:])[: each - 1], length) for each in ranks for length in lengths]
    return subject.sampler.first_fit(attrs, firsts)


def usual_shapes(subject: Subject, attrs: Attrs, rows: int = 7) -> Shapes | None:
    sampler = subject.sampler
    if hinted := sampler.hinted(attrs):
        return hinted[0]
    return fitted(subject, attrs, 83, rows) or sampler.shapes(attrs, 83 * rows)


def _broadcasts(subject: Subject, attrs: Attrs, shapes: Shapes) -> Iterator[Shapes]:
    """The inputs after the first as rows, columns and scalars, and the first as a row."""
    first, *others = shapes

    def variants(shape: Shape) -> list[Shape]:
        return [shape[-1:], (*shape[:-1], 1)[: len(shape)], ()]

    for turn in range(3):
        changed = dict(shapes)
        for at, name in enumerate(others):
            trial = changed | {name: variants(shapes[name])[(turn + at) % 3]}
            if subject.sampler.output_shapes(attrs, trial) is not None:
                changed = trial
        yield changed
    if others:
        yield shapes | {first: (1,) * (len(shapes[first]) - 1) + shapes[first][-1:]}


def _without_optional(subject: Subject, shapes: Shapes) -> Iterator[Shapes]:
    optional = [each.name for each in subject.definition.inputs if each.default is None]
    for absent in (optional, *([name] for name in optional)):
        yield {name: shape for name, shape in shapes.items() if name not in absent}


def _accepted(subject: Subject, cases: Sequence[Case]) -> list[Case]:
    distinct = {repr(case): case for case in cases}.values()
    accepts = subject.sampler.output_shapes
    return [case for case in distinct if accepts(case.attrs, case.shapes) is not None]


def branch_cases(subject: Subject) -> list[Case]:
    """One for each attribute set, and for each way to leave inputs out. The defaults come first."""
    found = [
        Case(attrs, shapes, "float32")
        for attrs in attribute_sets(subject)
        if (shapes := usual_shapes(subject, attrs) or fitted(subject, attrs, 19, rank=3))
    ]
    absent = [found[0]._replace(shapes=s) for s in _without_optional(subject, found[0].shapes)]
    # A branch on an attribute may lie inside one on an absent input.
    switches = [each.name for each in subject.sampler.attrs if each.type in ("bool", "enum")]
    choices = {repr([case.attrs.get(name) for name in switches]): case for case in found[::-1]}
    for case in choices.values():
        absent.append(case._replace(shapes=next(_without_optional(subject, case.shapes))))
    return _accepted(subject, [*found, *absent])


def shape_cases(subject: Subject) -> list[Case]:
    """The default attributes on hinted, broadcast and higher-rank shapes."""
    sampler, attrs = subject.sampler, subject.sampler.defaults
    usual = usual_shapes(subject, attrs)
    assert usual is not None
    broadcasts = [Case(attrs, shapes) for shapes in _broadcasts(subject, attrs, usual)]
    broadcasts[2] = broadcasts[2]._replace(scalars=() in list(broadcasts[2].shapes.values())[1:])
    found = [*(Case(attrs, shapes) for shapes in sampler.hinted(attrs)), *broadcasts]
    for attr in sampler.attrs:
        for value in (1, (0, 2)) if attr.type in ("axis", "axes") else ():
            changed = attrs | {attr.name: value}
            if shapes := fitted(subject, changed, 19, rank=3):
                found.append(Case(changed, shapes))
    return [case for case in _accepted(subject, found) if case != Case(attrs, usual)]


def deeper_cases(subject: Subject) -> list[Case]:
    """The default attributes on three axes or more, where axis 0 is not also axis -2."""
    attrs = subject.sampler.defaults
    shapes = fitted(subject, attrs, 19, rank=3)
    return [Case(attrs, shapes)] if shapes else []


def size_cases(subject: Subject, sizes: Sequence[tuple[int, int]]) -> list[Case]:
    """The default attributes on each (rows, row length) that the op accepts, or on one near it."""
    attrs = subject.sampler.defaults
    found = (fitted(subject, attrs, row, rows) for rows, row in sizes)
    return _accepted(subject, [Case(attrs, shapes) for shapes in found if shapes])


def kernel_cases(subject: Subject, branches: list[Case], dtypes: Sequence[str]) -> list[Case]:
    """Each dtype, branch, layout and kind of size once. Their product would take minutes."""
    usual, main = branches[0], "float32" if "float32" in dtypes else dtypes[0]
    found = [usual._replace(dtype=dtype) for dtype in dtypes]
    found += [case._replace(dtype=main) for case in branches[1:]]
    varied = [usual._replace(layout=layout) for layout in LAYOUTS if layout != "contiguous"]
    found += [c._replace(dtype=d) for c, d in zip(varied, itertools.cycle(sorted(dtypes)[::-1]))]
    sized = size_cases(subject, [(0, 5), (1, 1), (2, 4099), (301, 3)])
    point = Case(usual.attrs, dict.fromkeys(usual.shapes, ()))
    found += [case._replace(dtype=main) for case in (*shape_cases(subject), *sized, point)]
    floats = sum(each.kind is Kind.REAL for each in subject.definition.inputs)
    if floats > 1 and len(dtypes) > 1:
        found.append(
            usual._replace(dtype=dtypes[0], other_dtype=main if main != dtypes[0] else dtypes[1])
        )
    if subject.sampler.indices(usual.attrs, usual.shapes).uses:
        found += [usual._replace(dtype=main, other_dtype=each) for each in ("int32", "uint8")]
    return _accepted(subject, found)
