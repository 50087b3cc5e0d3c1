"""Finds the ops that an op calls, and turns definitions into operations in the right order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from opgen import resources
from opgen.language import conditions, limits
from opgen.language.calls import is_function
from opgen.language.definition import Definition
from opgen.language.operation import Operation
from opgen.language.schema import define, from_plain
from opgen.language.source import OpdefError, Place, error

_BUILT_IN = "opgen."  # marks the built-in ops among those that a generated module carries


Reader = Callable[[], Definition]


class TooLarge(OpdefError):
    """An op exceeds a limit once its calls are inlined."""


class _Callee(NamedTuple):
    owner: Library
    name: str
    calls: int
    place: Callable[[], Place]  # of the first call; finding it takes a pass over the text


class Library(Mapping[str, Operation]):
    """The ops of one folder, over those of a parent. Each is compiled when first needed."""

    def __init__(self, readers: Mapping[str, Reader], parent: Library | None = None) -> None:
        self._readers, self.parent = readers, parent
        self._definitions: dict[str, Definition] = {}
        self._sizes: dict[str, tuple[int, int]] = {}
        self._operations: dict[str, Operation] = {}

    def __contains__(self, name: object) -> bool:
        return self._owner(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._readers, *(self.parent or ())]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    def _owner(self, name: object) -> Library | None:
        return self if name in self._readers else self.parent and self.parent._owner(name)

    def definition(self, name: str) -> Definition:
        if name not in self._definitions:
            self._definitions[name] = self._readers[name]()
        return self._definitions[name]

    def _callees(self, name: str) -> list[_Callee]:
        found = []
        for formula in conditions.formulas(self.definition(name)):
            for called, count in formula.calls.items():
                owner = None if is_function(called) else self._owner(called)
                if owner:
                    place = partial(formula.place, formula.first_calls[called])
                    found.append(_Callee(owner, called, count, place))
        return found

    def measure(self, name: str, callers: tuple[tuple[Library, str], ...] = ()) -> tuple[int, int]:
        """Its operations and depth with calls inlined, found without inlining. Refuses cycles."""
        if name in self._sizes:
            return self._sizes[name]
        definition = self.definition(name)
        size = sum(formula.operations for formula in conditions.formulas(definition))
        depth, callers = 1, (*callers, (self, name))
        for owner, called, count, place in self._callees(name):
            if any(owner is library and called == each for library, each in callers):
                names = [each for _, each in callers]
                cycle = " -> ".join([*names[names.index(called) :], called])
                raise error(place(), f"a call cycle: {cycle}", "calls are inlined, so cannot recur")
            deep = len(callers) > limits.CALL_DEPTH
            inner = (0, len(callers)) if deep else owner.measure(called, callers)
            size, depth = size + count * inner[0], max(depth, 1 + inner[1])
            if depth > limits.CALL_DEPTH:
                cause = f"calls nest deeper than the limit of {limits.CALL_DEPTH}"
                raise TooLarge(*error(place(), cause, "write some of them out").args)
        if size > limits.OPERATIONS:
            cause = f"the op has more operations than the limit of {limits.OPERATIONS}"
            hint = "each call counts as all the operations of the op that it calls"
            raise TooLarge(*error(definition.forward.key, cause, hint).args)
        self._sizes[name] = size, depth
        return size, depth

    def __getitem__(self, name: str) -> Operation:
        owner = self._owner(name)
        if owner is None:
            raise KeyError(name)
        if owner is not self:
            return owner[name]
        if name not in self._operations:
            self.measure(name)
            for library, called, _, _ in self._callees(name):  # first, to keep the stack shallow
                library[called]
            self._operations[name] = Operation(self.definition(name), self)
        return self._operations[name]


def carried(operation: Operation) -> dict[str, dict[str, Any]]:
    """The op and all that it calls, as the literals that `from_carried` reads."""
    found: dict[str, dict[str, Any]] = {}
    pending = [operation]
    for each in pending:
        key = each.name if each.callees is operation.callees else _BUILT_IN + each.name
        if key not in found:
            found[key] = each.definition.plain()
            pending += [each.callees[name] for name in each.called]
    return found


def from_carried(carried: Mapping[str, Mapping[str, Any]]) -> Library:
    def readers(built_in: bool) -> dict[str, Reader]:
        return {
            key.removeprefix(_BUILT_IN): partial(from_plain, data, f"<opdef {data['name']}>")
            for key, data in carried.items()
            if key.startswith(_BUILT_IN) == built_in
        }

    return Library(readers(False), Library(readers(True)))


def opdef_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")
    )


def read(path: Path) -> Definition:
    from opgen.language.reader import read_file

    return define(read_file(path))


@cache
def built_in() -> Library:
    return Library({path.stem: partial(read, path) for path in opdef_files(resources.OPDEFS)})


def known(definition: Definition) -> Reader:
    return lambda: definition


def of(definitions: Sequence[Definition]) -> Library:
    """These ops, over the built-in ones."""
    return Library({each.name: known(each) for each in definitions}, built_in())
