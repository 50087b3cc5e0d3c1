"""The values of a call: ordinary ones, and the ones at which kernels and formulas go wrong."""

from __future__ import annotations

import enum
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import dtypes
from opgen.ir.node import Kind
from opgen.language.definition import Input
from opgen.tools import samples
from opgen.tools.check.cases import Attrs, Case
from opgen.tools.check.interpret import Interpreter
from opgen.tools.check.precise import Array, limits
from opgen.tools.check.subject import Subject

_WIDE = 20.0  # as far as textbook formulas stay accurate in float64
_SMALLEST_GUARD = 1e-30  # a smaller constant only keeps 0 away, at the end of float32's range
_ROUND_NUMBERS = (0.0, 0.5, 1.0, 2.0, 3.0, 6.0, 10.0)
# Where exp and erfc, and their products, leave each type's range.
_EDGES = (9.5, 11.1, 13.0, 17.0, 26.7, 37.0, 44.5, 87.5, 88.8, 103.5, 355.0, 709.8, 745.0, 1e4)


class Reach(enum.Enum):
    ORDINARY = "inside the formula's domain"
    WIDE = "up to 20 in size, and on and around the formula's constants"
    FAR = "up to 1e6 in size, and down to 1e-6"
    EXTREME = "the type's whole range, inf and NaN, whatever `samples` says"
    # A norm or a variance is small only if all of its terms are, which scattered values never are.
    TINY = "ordinary values times 1e-6, or less, to get below the formula's smallest constant"
    SMALL = "ordinary values times 1e-3"
    LARGE = "ordinary values times 1e4"
    ROWS = "ordinary values, each row of the first input at a scale of its own"
    # In all the others, an index stays inside its axis.
    STRAY = "ordinary values, with some indices outside their axis"
    REPEATED = "ordinary values, with only three different indices"


SCALED = (Reach.TINY, Reach.SMALL, Reach.LARGE, Reach.ROWS)


class Sample(NamedTuple):
    inputs: dict[str, Any]  # None where absent
    cotangents: dict[str, Array]  # by their names, such as `dy`
    attrs: Attrs
    seed: int
    layout: str = "contiguous"
    reach: Reach = Reach.ORDINARY

    @property
    def arguments(self) -> dict[str, Any]:
        return self.inputs | self.cotangents | self.attrs


def _special(dtype: str, reach: Reach, constants: Sequence[float]) -> Array:
    info = limits(dtype)
    limit = {Reach.WIDE: 100.0, Reach.FAR: 1e6}.get(reach, math.inf)
    kinks = np.array([c for c in (*_ROUND_NUMBERS, *constants[:40]) if c <= limit])
    step = float(info.eps) if reach is Reach.EXTREME else 2.0**-10
    sizes = [*kinks, *(kinks * (1 + step)), *(kinks * (1 - step)), *(kinks * 1.25)]
    if reach is not Reach.WIDE:
        sizes += _EDGES
    if reach is Reach.EXTREME:
        ends = [float(each) for each in (info.max, info.tiny, info.smallest_subnormal, info.eps)]
        sizes = [math.inf, math.nan, *ends, *map(math.sqrt, ends), *sizes]
    return np.array([sign * size for size in dict.fromkeys(sizes) for sign in (1, -1)])


def _spread(dtype: str, reach: Reach, shape: samples.Shape, rng: np.random.Generator) -> Array:
    """Half of them evenly spread, and half evenly in their exponents."""
    info = limits(dtype)
    low, high, even = {
        Reach.WIDE: (1e-3, _WIDE, _WIDE),
        Reach.FAR: (1e-6, 1e6, 120),
        Reach.EXTREME: (float(info.smallest_subnormal), float(info.max), 120),
    }[reach]
    sizes = np.exp(rng.uniform(math.log(low), math.log(high), shape))
    scattered = sizes * rng.choice([-1, 1], shape)
    return np.where(rng.random(shape) < 0.5, rng.uniform(-even, even, shape), scattered)


class _Drawer(NamedTuple):
    subject: Subject
    reach: Reach
    constants: Sequence[float]
    pointwise: bool
    ordered: bool  # It scans or ranks.
    rng: np.random.Generator

    def _places(self, shape: samples.Shape, first: bool) -> Array:
        """Which elements leave the ordinary range. One inf spoils a whole row's sum."""
        if self.pointwise or self.reach is Reach.WIDE:
            return self.rng.random(shape) < (0.9 if first else 0.3)
        row = max(shape[-1], 1) if shape else 1
        rates = self.rng.choice([0, 0.7 / row, 0.7 / row, 0.5], (*shape[:-1], 1)[: len(shape)])
        return self.rng.random(shape) < (rates if first else rates / 4)

    def _scale(self, shape: samples.Shape, first: bool) -> Array:
        tiny = min([1e-6, *(c / 1000 for c in self.constants if c >= _SMALLEST_GUARD)])
        if self.reach is not Reach.ROWS:
            return {Reach.TINY: tiny, Reach.SMALL: 1e-3, Reach.LARGE: 1e4}[self.reach]
        ladder = [1e-2, 1e2, 1e-4, 1e5, 1e-6, 0.1, tiny] if first else [1.0]
        return np.resize(ladder, (*shape[:-1], 1)[: len(shape)])

    def vary(self, each: Input, ordinary: Array) -> Array:
        shape, rng = ordinary.shape, self.rng
        first = each is self.subject.definition.inputs[0]
        hint = self.subject.definition.samples.ranges.get(each.name)
        if self.reach in (Reach.ORDINARY, Reach.STRAY, Reach.REPEATED) or each.kind is Kind.BOOL:
            return ordinary
        if self.reach in SCALED:
            if each.kind is Kind.INT:
                return ordinary
            scaled = ordinary.astype(np.float64) * self._scale(shape, first)
            low, high = hint or (-math.inf, math.inf)
            inside = (scaled >= low) & (scaled <= high)
            return np.where(inside, scaled, ordinary).astype(ordinary.dtype)
        if each.kind is Kind.INT:
            whole = [int(c) for c in self.constants if c < 2**62]
            pool = [0, 1, -1, 7, -7, 100, *whole, *(-c for c in whole)]
            pool += [2**24 + 1, -(2**31), 2**40] if self.reach is Reach.EXTREME else []
            varied = rng.choice(pool, shape)
        else:
            dtype = str(dtypes.name_of(ordinary.dtype))
            special = _special(dtype, self.reach, self.constants)
            chosen = rng.random(shape) < 0.3
            spread = _spread(dtype, self.reach, shape, rng)
            varied = np.where(chosen, rng.choice(special, shape), spread)
        places = np.asarray(self._places(shape, first))
        if each.kind is Kind.REAL and first and self.pointwise:
            count = min(special.size, varied.size // 2)
            varied.flat[:count], places.flat[:count] = special[:count], True
        if hint and self.reach is not Reach.EXTREME:
            places &= (varied >= hint[0]) & (varied <= hint[1])
        found = np.where(places, varied, ordinary.astype(varied.dtype))
        in_rows = first and not self.pointwise and len(shape) > 1 and shape[0] > 2
        if in_rows and each.kind is Kind.REAL and self.reach is not Reach.WIDE and not hint:
            found[-1] = ordinary[-1].astype(np.float64) + 1000  # a large mean, little spread
        if (
            self.ordered
            and each.kind is Kind.REAL
            and self.reach is Reach.EXTREME
            and found.size > 8
        ):
            # Chance alone would seldom put these in the middle of a row.
            found.flat[rng.integers(found.size // 3, found.size, 3)] = -np.inf, np.inf, np.nan
        return found.astype(ordinary.dtype)


def _strays(use: samples.Use, dtype: Any) -> list[int]:
    """Just outside the axis, and where an index that is narrowed or scaled comes back inside."""
    near = [at for n in (*use.sizes, use.high + 1) for at in (n, -n - 1, -n)]
    far = [2**31, 2**32 + 1, -(2**32), 2**62, np.iinfo(dtype).min, np.iinfo(dtype).max]
    found = dict.fromkeys([-1, *near, *far])
    return [at for at in found if np.iinfo(dtype).min <= at <= np.iinfo(dtype).max]


def _with_indices(
    inputs: dict[str, Any], uses: Mapping[str, samples.Use], reach: Reach, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    """As many sets of inputs as it takes to try every stray beside some valid indices."""
    if reach is Reach.REPEATED:
        few = {name: np.resize(inputs[name], 3) for name in uses if inputs[name].size}
        yield inputs | {n: np.asarray(rng.choice(x, inputs[n].shape)) for n, x in few.items()}
    elif reach is not Reach.STRAY:
        yield inputs
    for name, use in uses.items() if reach is Reach.STRAY else ():
        valid = inputs[name]
        strays, room = _strays(use, valid.dtype), (valid.size + 1) // 2
        for start in range(0, len(strays), room) if room else ():
            some, changed = strays[start : start + room], valid.copy()
            places = rng.permutation(valid.size)[: max(len(some), valid.size // 4)]
            changed.flat[places] = np.resize(np.array(some, valid.dtype), len(places))
            yield inputs | {name: changed}


def _ordinary(
    subject: Subject, case: Case, ranges: Mapping[str, Any], rng: np.random.Generator
) -> dict[str, Any]:
    declared, other = subject.definition.inputs, case.other_dtype or case.dtype
    types = dict.fromkeys(case.shapes, other if other in dtypes.ALL_FLOATS else case.dtype)
    types[declared[0].name] = case.dtype
    arrays = subject.sampler.arrays(case.attrs, case.shapes, ranges, types, rng)
    for name in (
        () if other in dtypes.ALL_FLOATS else subject.sampler.indices(case.attrs, case.shapes).uses
    ):
        narrow = arrays[name].astype(other)
        arrays[name] = narrow if np.array_equal(narrow, arrays[name]) else arrays[name]
    return {each.name: arrays.get(each.name) for each in declared}


def _cotangents(call: Interpreter, reach: Reach, rng: np.random.Generator) -> dict[str, Array]:
    found = {}
    for name, node in call.outputs.items():
        if node.kind is Kind.REAL:
            shape = call.shape(node)
            values = rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)
            if reach is Reach.EXTREME and call.is_pointwise:
                odd = rng.choice([0, np.inf, np.nan, 1e-30, -6e4], shape)
                values = np.where(rng.random(shape) < 0.05, odd, values)
            found[f"d{name}"] = np.asarray(values).astype(dtypes.to_numpy(call.dtype(node)))
    return found


def draw(subject: Subject, case: Case, reaches: Sequence[Reach]) -> Iterator[Sample]:
    """A sample of each reach, or for strays a few. The same case always gives the same ones."""
    rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
    ranges = subject.sampler.ranges(case.attrs, case.shapes)
    uses = subject.sampler.indices(case.attrs, case.shapes).uses
    forward, declared = subject.operation.forward, subject.definition.inputs
    present = [each for each in declared if each.name in case.shapes]
    scalars = [each for each in present if case.scalars and each is not declared[0]]
    for reach in reaches:
        drawn = _ordinary(subject, case, ranges, rng)
        seed = int(rng.integers(2**64, dtype=np.uint64))
        call = Interpreter(forward, drawn | case.attrs, seed)
        drawer = _Drawer(subject, reach, call.constants(), call.is_pointwise, call.is_ordered, rng)
        drawn |= {e.name: drawer.vary(e, drawn[e.name]) for e in present if e.name not in uses}
        for inputs in _with_indices(drawn, uses, reach, rng):
            for each in scalars:
                if not (value := inputs[each.name]).ndim:
                    inputs[each.name] = float(value) if each.kind is Kind.REAL else value.item()
            call = Interpreter(forward, inputs | case.attrs, seed)
            cotangents = _cotangents(call, reach, rng) if subject.operation.differentiable else {}
            yield Sample(inputs, cotangents, case.attrs, seed, case.layout, reach)
