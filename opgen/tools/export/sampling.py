"""The samples of sizes and attributes that the search tries. They are seeded."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgen.tools.export import sums
from opgen.tools.export.candidates import Candidate
from opgen.tools.export.entry import ALIGNED, TASKS, Entry, size_variable
from opgen.tools.export.evaluation import variable_of
from opgen.tools.export.sums import Atom, Sum, Trials, Values

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59)  # no two are equal by chance
_ROWS = 1500  # of each kind of neighbour
_LIKELY_ROWS = 6000
_FAR = 2**59  # beyond any size
_SEARCHED = 2**31
_MOST_FACTOR = 1000
_MOST_BITS = 62  # in the product of a sample's sizes


def first(entry: Entry) -> dict[Atom, int]:
    attributes = [entry.order.operation.attrs[e.name] for e in entry.numbers if e.type == "int"]
    sample = {variable_of(node): 5 + 2 * at for at, node in enumerate(attributes)}
    aliases = dict.fromkeys(entry.aliases.values(), 0)
    return {**dict(zip(map(size_variable, entry.sizes), _PRIMES)), **sample, **aliases, TASKS: 8}


def _is_count(variable: Atom) -> bool:
    """Whether it is a size or an int, and no flag or fact of the machine."""
    return variable.high > TASKS.high


def _is_size(variable: Atom) -> bool:
    return _is_count(variable) and isinstance(variable.source, str)


def oddity(trials: Trials) -> np.ndarray[Any, Any]:
    """How many special or equal values each has. Those would make its plan narrow."""
    found = np.zeros(trials.count)
    counts = [column for each, column in trials.columns.items() if _is_count(each)]
    for at, column in enumerate(counts):
        found += np.select([column <= 0, column == 1, column < 5], [1000, 100, 10], 0)
        found += sum(5 * (column == other) for other in counts[:at])
        found += np.abs(np.log2(np.maximum(np.abs(column), 1)) - 5) / 10
    return found


def _variables(candidate: Candidate) -> list[Atom]:
    read = [*candidate.guards, candidate.cost, *(n for a in candidate.arrays for n in a.shape)]
    return sorted((a for a in sums.atoms_in(read) if not a.args), key=lambda atom: atom.rank)


def _equations(candidate: Candidate) -> list[Sum]:
    """The sums that its guards want to be 0, and those that tie variables together."""
    found = [sums.subtracted(guard, sums.constant(1)) for guard in candidate.guards]
    for atom in sums.atoms_in(candidate.guards):
        if atom.op == "zero" and (
            sums.of(atom) in candidate.guards or sums.split(*atom.args)[1][1:]
        ):
            found += atom.args
    return found


def _solved(trials: Trials, candidate: Candidate, rng: np.random.Generator) -> Trials:
    """Moves variables towards the equations by Newton's steps, in another order for each sample."""
    moves = [
        (equation, variable, ((product[:at] + product[at + 1 :], factor),))
        for equation in _equations(candidate)
        for product, factor in equation
        for at, variable in enumerate(product)
        if not variable.args
    ]
    for rounds_left in reversed(range(4)):
        for equation, variable, slope in moves:
            moved = rng.random(trials.count) < (0.5 if rounds_left else 1)
            step = trials(sums.applied("floor_divide", equation, slope))
            column = _within(variable, trials(sums.of(variable)) - moved * step)
            trials = Trials({**trials.columns, variable: column}, trials.count)
    return trials


def _within(variable: Atom, values: Any) -> Values:
    found: Values = np.clip(values, variable.low, variable.high)
    return found


def _crossing(candidate: Candidate, difference: Sum, variable: Atom) -> int:
    """Where its sign changes as one variable grows, which a quotient hides from Newton's steps."""
    low, high = max(variable.low, -_SEARCHED), _SEARCHED
    while high - low > 1:
        points = np.unique(np.linspace(low, high, _ROWS).astype(np.int64))
        trials = Trials.repeating(candidate.sample, len(points))
        signs = np.sign(Trials({**trials.columns, variable: points}, len(points))(difference))
        if not (at := int(np.argmax(signs != signs[0]))):
            return 0
        low, high = points[at - 1 : at + 1]
    return int(high)


def _telling_values(candidate: Candidate) -> Values:
    """Those at which a guard may turn: what it compares, and their neighbours and multiples."""
    base, atoms = Trials.repeating(candidate.sample, 1), sums.atoms_in(candidate.guards)
    compared = [side for atom in atoms for arg in atom.args for side in sums.sides(arg)]
    met = {0, 2, 4, *(int(base(part)[0]) for part in (*map(sums.of, atoms), *compared))}
    for atom in (each for each in atoms if each.op in sums.COMPARISONS):
        quotients = [each for each in sums.atoms_in(atom.args) if each.op == "floor_divide"]
        hidden = [each for each in sums.atoms_in(map(sums.of, quotients)) if not each.args]
        met |= {_crossing(candidate, atom.args[0], each) for each in hidden if _is_count(each)}
    divisors = [int(base(atom.args[1])[0]) for atom in atoms if atom.op == "floor_divide"]
    periods = itertools.accumulate(filter(None, divisors), operator.mul)
    met |= {period * count for period in periods for count in (1, 3, 7)}
    near = {times * n + step for n in met for times in (1, -1, 2) for step in (-1, 0, 1)}
    literals = {abs(sums.split(each)[0]) for each in compared} - {0}
    factors = {k for n in literals if n < _FAR for k in range(2, _MOST_FACTOR) if n % k == 0}
    equalled = {int(base(side)[0]) for atom in atoms if atom.op == "zero" for side in atom.operands}
    return np.array(sorted({n for n in near | factors if abs(n) < _FAR} | equalled))


def neighbours(candidate: Candidate, rng: np.random.Generator) -> Trials:
    """Its sample, with one or more variables set to small values or to telling ones."""
    variables = [each for each in _variables(candidate) if each not in (TASKS, ALIGNED)]
    values = _telling_values(candidate)
    alone = len(variables) * len(values)
    trials = Trials.repeating(candidate.sample, alone + 2 * _ROWS)
    columns = trials.columns
    for at, variable in enumerate(variables):
        column = trials(sums.of(variable)).copy()
        column[at * len(values) :][: len(values)] = values
        drawn = [rng.integers(0, 3, _ROWS), rng.choice(values[values >= variable.low], _ROWS)]
        changed = rng.random(2 * _ROWS) < 0.5
        column[alone:] = np.where(changed, np.concatenate(drawn), column[alone:])
        columns[variable] = _within(variable, column)
    trials = Trials(columns, trials.count)
    trials = trials.followed_by(_solved(trials, candidate, rng))
    lengths = (column for each, column in trials.columns.items() if _is_size(each))
    bits = sum((np.log2(np.maximum(each, 1)) for each in lengths), np.zeros(trials.count))
    return trials.where(bits < _MOST_BITS)


def elements(candidate: Candidate, trials: Trials) -> Values:
    """Of its largest array."""
    volumes = (
        functools.reduce(sums.multiplied, a.shape, sums.constant(1)) for a in candidate.arrays
    )
    largest: Values = np.max([trials(each) for each in volumes], axis=0)
    return largest


def _likely_for(candidate: Candidate, count: int, rng: np.random.Generator) -> tuple[Trials, Any]:
    """With how unusual each one is."""
    variables, columns = _variables(candidate), Trials.repeating(candidate.sample, count).columns
    lengths = [each for each in variables if _is_size(each)]
    shares = rng.exponential(size=(len(lengths), count)) * (
        rng.random((len(lengths), count)) > 0.15
    )
    bits = dict(zip(lengths, shares / np.maximum(shares.sum(0), 1e-9) * rng.uniform(2, 28, count)))
    rough = rng.random(count) < 0.3
    for each in variables:
        exponent = bits.get(each, rng.uniform(0, 7, count))
        columns[each] = np.rint(2 ** np.where(rough, exponent, np.rint(exponent))).astype(np.int64)
        if not _is_count(each):
            columns[each] = rng.integers(0, each.high + 1, count)
    columns |= {TASKS: 4 << rng.integers(0, 5, count), ALIGNED: np.ones(count, np.int64)}
    trials = _solved(Trials(columns, count), candidate, rng)
    size = np.log2(np.maximum(elements(candidate, trials), 1))
    longest = max(candidate.arrays, key=lambda array: len(array.shape)).shape or (sums.constant(1),)
    row = np.log2(np.maximum(trials(longest[-1]), 1))
    ones = sum(columns[each] == 1 for each in lengths)
    rarity = np.abs(size - 21) / 3 + np.abs(row - 10) + 2 * ones + 3 * rough
    return trials, np.where(size <= 30, rarity, np.inf)


def has_elements(candidate: Candidate) -> bool:
    """Whether it was made for sizes of which none is 0."""
    return all(size for each, size in candidate.sample.items() if _is_size(each))


def likely(general: Sequence[Candidate], rng: np.random.Generator) -> Trials:
    """Samples of the calls that users make, the most usual first."""
    working = [*filter(has_elements, general)]
    trials, rarities = Trials({}, 0), [np.zeros(0)]
    for at, candidate in enumerate(working):
        found, rarity = _likely_for(candidate, _LIKELY_ROWS // len(working), rng)
        trials = trials.followed_by(found) if at else found
        rarities.append(rarity + min(at, 1))
    rarity = np.concatenate(rarities)
    return trials.where(np.argsort(rarity, kind="stable")[: np.isfinite(rarity).sum()])
