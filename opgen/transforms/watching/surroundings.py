"""What a function reads besides its arguments, and a quick test that none of it has changed.

Code gets at a value only through the variables, attributes and imports that it names. So the search
follows the names of each piece of code just before it first runs. Every value found is pure, or is
guarded, or makes the function `unknown`.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, cast

import numpy as np

from opgen.transforms.watching import purity
from opgen.transforms.watching.guards import (
    MISSING,
    Guard,
    contents,
    current,
    items_of,
    same_items,
    same_type,
    slot_value,
)
from opgen.transforms.watching.namespaces import Namespace, is_lazy_package, namespaces_of
from opgen.transforms.watching.uses import Uses, format_fields, is_special, uses_of

_MOST_FACTS = 20_000  # beyond this, tracing again is no slower than comparing


class Surroundings:
    def __init__(self, function: object) -> None:
        self.facts: list[Any] = []  # a trace holds wherever these are equal
        self.guards: list[Guard] = []  # while these hold, so do the facts
        self.unknown: str | None = None  # why the function may change with no guard failing
        self.by_identity = False  # the code can tell equal objects apart
        self.arrays: list[Any] = []
        self.labels = defaultdict[int, set[str]](set)  # by the id of a value that was found
        self.found: dict[int, tuple[int, Any]] = {}  # by id: the value's number, and the value
        self.code: dict[int, tuple[CodeType, Uses]] = {}  # by id: what has run, and was found
        self._ran: set[int] = set()
        self._waiting = defaultdict[int, list[tuple[CodeType, FunctionType]]](list)
        self._special = defaultdict[int, set[str]](set)  # by code: such names as `__call__`
        self._attributes: set[str] = set()
        self._tallies: set[str] = set()
        self._written: set[str] = set()
        self._reflecting: set[str] = set()  # the names of classes whose methods compute names
        self._passed = {""}  # the labels of values that are used as a whole
        self._namespaces: list[Namespace] = []
        # Guards for what is only added to, such as a counter. They start to count if it is read.
        self._dormant = defaultdict[int, dict[str, Guard]](dict)
        self._pending: list[tuple[str, Any]] = []
        self.add(function)

    def add(self, value: object) -> None:
        self._pending.append(("", value))
        self._search()

    def enter(self, code: CodeType) -> None:
        """`code` is about to run. The caller keeps it alive."""
        self._ran.add(id(code))
        if id(code) in self._special:
            self._attributes |= self._special[id(code)]
        if id(code) in self._special or id(code) in self._waiting:
            self._search(self._waiting.pop(id(code), ()))

    def _doubt(self, reason: str) -> None:
        self.unknown = self.unknown or reason

    def _search(self, functions: Iterable[tuple[CodeType, FunctionType]] = ()) -> None:
        try:
            for each in functions:
                self._follow(*each)
            while len(self.facts) + len(self._pending) <= _MOST_FACTS:
                if not self._pending:
                    self._follow_attributes()
                if not self._pending:
                    return
                self._visit(*self._pending.pop())
            self._doubt("it reaches too many values to compare")
        except Exception as problem:  # such as a container that another thread resizes
            self._doubt(f"what it closes over could not be read: {problem!r}")

    def _watch(self, label: str, read: Callable[[], Any]) -> None:
        self.guards.append((read, value := read()))
        self._pending.append((label, value))

    def _watch_name(self, holder: object, name: str, read: Callable[[], Any]) -> None:
        if guard := self._dormant[id(holder)].pop(name, None):
            self.guards.append(guard)
        self.facts.append(name)
        self._watch(name, read)

    def _tally(self, holder: object, name: str, read: Callable[[], Any], deep: bool) -> None:
        """For a name that is written or added to, and whose value is not otherwise read."""
        value = read()
        factory = getattr(value, "default_factory", None) if type(value) is defaultdict else None
        listing = type(value) in purity.TALLIES and factory in (None, int, float)
        if listing and not (deep and not all(purity.is_scalar(v) for _, v in items_of(value))):
            self._dormant[id(value)].setdefault("", same_items(value))
        elif not (value is MISSING or purity.is_scalar(value)):
            return self._watch_name(holder, name, read)
        self._dormant[id(holder)].setdefault(name, (read, value))

    def _visit(self, label: str, value: Any) -> None:
        kind = type(value)
        self.facts.append((kind, purity.scalar_in(value)))
        if value is MISSING or purity.is_scalar(value):
            self._attributes |= format_fields(value)
            return
        self.labels[id(value)].add(label)
        if id(value) in self.found:
            self.facts.append(self.found[id(value)][0])
            return
        self.found[id(value)] = len(self.found), value
        if purity.is_pure(value):
            self.facts.append(value)
            if purity.is_op(value):
                self._open(value)
        elif value is id:
            self.by_identity = True
        elif purity.is_setting(value):
            self._watch("", value)
        elif kind is ContextVar:
            self._watch("", partial(current, value))
        elif (parts := purity.parts_of(value)) is not None:
            self._pending += [("", each) for each in parts]
            self._open(value)
        elif purity.is_array(value):
            self.arrays.append(value)
            fact, guard = same_type(value)
            self.facts.append(fact)
            self.guards.append(guard)
            if purity.is_tensor(value) or issubclass(kind, np.ndarray):
                self._visit_instance(label, value)
        elif kind is FunctionType:
            self.facts.append(value.__code__)
            self._await(value.__code__, value)
            self._open(value)
        elif issubclass(kind, type) and purity.is_written_in_python(value):
            self.facts += [value, [name for name in vars(value) if is_special(name)]]
            self._pending += [("", each) for each in (kind, *value.__bases__)]
            self._open(value)
        elif purity.is_transparent(kind):
            self._visit_instance(label, value)
        else:
            self._doubt(f"it uses {purity.described(label, value)}, which opgen cannot watch")

    def _visit_instance(self, label: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, purity.CONTAINERS):
            self._guard_items(value)
            self.facts.append(len(items := items_of(value)))
            inner = f"{label}[]" if label and kind in purity.CONTAINERS else ""
            self._pending += [each for key, item in items for each in (("", key), (inner, item))]
        if purity.is_written_in_python(kind) and not is_lazy_package(value):
            self._watch("", partial(type, value))
        for slot in purity.slots_of(kind):
            self._watch(slot.__name__, partial(slot_value, slot, value))
        self._open(value)

    def _guard_items(self, container: object) -> None:
        self.guards += [*self._dormant.pop(id(container), {}).values(), same_items(container)]

    def _open(self, owner: object) -> None:
        spaces, guards = namespaces_of(owner)
        self._namespaces += spaces
        self.guards += [*guards, *(space.guard() for space in spaces)]
        for space in spaces:
            for name, member in space.implicit().items():
                if type(member) is FunctionType and id(member.__code__) not in self._ran:
                    self._special[id(member.__code__)].add(name)
                else:
                    self._watch_name(space.members, name, partial(space.members.get, name))

    def _await(self, code: CodeType, function: FunctionType) -> None:
        """`code` is that of `function`, or of one that it defines."""
        if id(code) in self._ran:
            self._follow(code, function)
        else:
            self._waiting[id(code)].append((code, function))

    def _follow(self, code: CodeType, function: FunctionType) -> None:
        uses = uses_of(code)
        self.code[id(code)] = code, uses
        self._attributes |= uses.attributes
        self._tallies |= uses.tallies
        self._written |= uses.tallies | uses.stores
        self._passed.update(uses.escaped, (label for label, _ in uses.operands))
        if uses.reflects:
            self._reflecting.add(function.__qualname__.rpartition(".")[0])
        if str(function.__globals__.get("__name__")).startswith("opgen."):  # such as `manual_seed`
            self._doubt(f"it calls `opgen.{code.co_name}`")
        if uses.obscure:
            self._doubt(f"`{code.co_name}` uses {uses.obscure}")
        if code is function.__code__:
            self.guards.append((partial(getattr, function, "__code__"), code))
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._watch("", partial(getattr, function, name))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for name in sorted(uses.variables | {each.removesuffix("[]") for each in uses.tallies}):
            holder: Any = function.__globals__
            read = partial(holder.get, name, MISSING)
            if name in code.co_freevars or name in code.co_cellvars:
                holder = cells.get(name)
                read = partial(contents, holder)
            elif name not in holder and name in uses.variables:
                builtins = cast(Any, function).__builtins__
                self._watch(name, partial(builtins.get, name, MISSING))
            if holder is not None and name in uses.variables:
                self._watch_name(holder, name, read)
            elif holder is not None:
                self._tally(holder, name, read, f"{name}[]" in uses.tallies)
        for name in sorted(uses.imports):
            self._watch(name, partial(sys.modules.get, name))
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._await(inner, function)

    def _follow_attributes(self) -> None:
        reflecting = self._reflecting_classes() if self._reflecting else ()
        for at, space in enumerate(self._namespaces):
            owner, members = space.owner, space.members
            for name in space.newly_read(self._attributes):
                self.facts.append(at)
                self._watch_name(members, name, partial(members.get, name, MISSING))
            # An assignment to an instance matters only if its class has a setter.
            for label in space.newly_written(self._written if space.is_class else self._tallies):
                name = label.removesuffix("[]")
                self._tally(members, name, partial(members.get, name, MISSING), label != name)
            # The `==` and the `repr` of a SimpleNamespace read all that it holds.
            labels = self.labels[id(owner)] if type(owner) is SimpleNamespace else ()
            shown = any(each in self._passed or "[" in each for each in labels)
            kind = owner if space.is_class else type(owner)
            if not space.whole and (shown or kind in reflecting):
                space.whole = True
                self._guard_items(members)
                public = [item for item in members.items() if not is_special(item[0])]
                self._pending += [("", each) for item in public for each in item]

    def _reflecting_classes(self) -> set[type]:
        """Those with a method that computes names of attributes, their heirs, and all bases."""
        classes = [space.owner for space in self._namespaces if space.is_class]
        if self._reflecting - {each.__qualname__ for each in classes}:
            self._doubt("it computes the name of an attribute")
        lines = [each.__mro__ for each in classes]
        chosen = (line for line in lines if any(c.__qualname__ in self._reflecting for c in line))
        return {each for line in chosen for each in line}
