"""Where an object keeps its attributes, and which of them some code may read."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from opgen.bridges.pytorch import private
from opgen.transforms.watching import purity
from opgen.transforms.watching.guards import Guard
from opgen.transforms.watching.uses import is_special


def is_lazy_package(value: object) -> bool:
    """opgen itself, or a package of generated ops. Each loads a name when it is first used."""
    return value is sys.modules["opgen"] or type(value).__module__ == "opgen.runtime.package"


class Namespace:
    """One dict of attributes. Each name in it is looked at once."""

    def __init__(self, owner: Any, members: Mapping[str, Any]) -> None:
        self.owner, self.members = owner, members
        self.is_class = issubclass(type(owner), type)
        self.whole = False  # all of it is watched
        self.absent: set[str] = set()  # names that code reads, and that must not appear here
        self._read: set[str] = set()
        self._written: set[str] = set()

    def newly_read(self, names: set[str]) -> list[str]:
        """Those of `names` that are here, and that no earlier call gave."""
        if not (names := names - self._read):
            return []
        self._read |= names
        if is_lazy_package(self.owner):
            for name in names.intersection(self.owner.__all__):
                getattr(self.owner, name)
        present = self.members.keys() & names
        self.absent |= names - present
        return sorted(present)

    def newly_written(self, labels: set[str]) -> list[str]:
        labels = labels - self._written
        self._written |= labels
        return sorted(each for each in labels if each.removesuffix("[]") not in self._read)

    def implicit(self) -> dict[str, Any]:
        """The members that Python calls with no code naming them."""
        if self.is_class:
            special = ((name, each) for name, each in self.members.items() if is_special(name))
            return {name: each for name, each in special if callable(each) or purity.parts_of(each)}
        dynamic = issubclass(type(self.owner), ModuleType) and not is_lazy_package(self.owner)
        found = self.members.get("__getattr__") if dynamic else None
        return {"__getattr__": found} if found else {}

    def guard(self) -> Guard:
        return partial(self.members.keys().isdisjoint, self.absent), True


def namespaces_of(owner: Any) -> tuple[list[Namespace], list[Guard]]:
    """With guards that `owner` keeps those very dicts."""
    kind = type(owner)
    if issubclass(kind, type):
        members, size, line = vars(owner), len(vars(owner)), owner.__mro__
        # A new special method, such as `__bool__`, would be called with no code naming it.
        same = lambda: len(members) == size and owner.__mro__ is line  # noqa: E731
        return [Namespace(owner, members)], [(same, True)]
    if not kind.__dictoffset__:
        return [], []
    members = purity.attributes_of(owner)
    if kind is FunctionType or issubclass(kind, ModuleType):
        return [Namespace(owner, members)], []
    reads = [partial(object.__getattribute__, owner, "__dict__")]
    if issubclass(kind, getattr(sys.modules.get("torch.nn"), "Module", ())):
        reads += [partial(members.get, name) for name in private.MODULE_TABLES if name in members]
    guards: list[Guard] = [(read, read()) for read in reads]
    return [Namespace(owner, each) for _, each in guards], guards
