"""What a function can read besides its arguments, so that a trace of it never goes stale unseen.

The search starts from its closure, its defaults and the globals that its code names. It goes on
through containers, the functions found there, and the attributes that any of that code names.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import operator
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from opgen.runtime.op import op_of
from opgen.transforms.trace import is_array

Path = tuple[Any, ...]

PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range)
_LIBRARIES = frozenset({"opgen", "numpy", "ml_dtypes", "scipy", "torch", "dask", "cupy", "pycuda"})
_MOST_VALUES = 2000  # beyond this, tracing again is no slower than comparing
_MISSING = object()
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_CONTAINERS = (*_MAPPINGS, list, tuple, deque, UserList)
_UNPREDICTABLE = frozenset({"random", "vars", "globals"})
_COMPUTES_NAMES = frozenset({"getattr", "attrgetter", "asdict", "astuple", "replace"})
# Methods that syntax calls without naming them, and the one that torch's `__call__` leads to.
_IMPLICIT = frozenset(
    {f"__{name}__" for name in ("call", "wrapped", "getitem", "getattr", "iter", "len", "bool")}
    | {f"__{name}__" for name in ("contains", "enter", "float", "index", "array", "neg")}
    | {f"__{r}{name}__" for r in ("", "r") for name in ("add", "sub", "mul", "truediv", "pow")}
    | {"forward"}
)


def _is_library(module: object) -> bool:
    top = str(module).partition(".")[0]
    return top in _LIBRARIES or (top in sys.stdlib_module_names and top != "__main__")


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(code.co_names).union(texts, *inner)


@functools.lru_cache(maxsize=1024)
def _imports_in(code: CodeType) -> tuple[str, ...]:
    found = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
    inner = (_imports_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(name for name in itertools.chain(found, *inner) if not _is_library(name))


def _is_decorated(member: object) -> bool:
    return inspect.ismethoddescriptor(member) and hasattr(member, "__wrapped__")


def _methods(owner: object, name: str) -> list[Any]:
    """Every definition of a method or a property, since `super()` reaches the overridden ones."""
    found = []
    for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
        member = vars(base).get(name)
        if isinstance(member, property):
            found.append(member.fget)
        elif isinstance(member, staticmethod | classmethod):
            found.append(member.__func__)
        elif isinstance(member, FunctionType) or _is_decorated(member):
            found.append(member)
    return found


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Opaque:
    """One of opgen's wrappers, of which only `__wrapped__` bears on a trace."""


class _Identity:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


class Surroundings:
    """Paths under `ignored` are the function's own side effects, such as a counter."""

    def __init__(self, function: object, ignored: Collection[Path] = ()) -> None:
        self.arrays: list[Any] = []
        self.facts: dict[Path, Any] = {}  # a trace holds wherever these are equal
        self.names: set[str] = set()
        self.unpredictable = False  # it may give other values with nothing here changed
        self._guards: list[tuple[Callable[[], Any], Any]] = []
        self._ignored = ignored
        self._seen: dict[int, Path] = {}
        self._objects: list[tuple[Path, Any, set[str]]] = []
        self._pending: list[tuple[Path, Any]] = [((), function)]
        while self._pending and len(self.facts) <= _MOST_VALUES:
            self._visit(*self._pending.pop())
            if not self._pending:
                self._visit_attributes()
        self._guard_namespaces()
        self.unpredictable |= bool(self._pending) or bool(self.names & _UNPREDICTABLE)

    def hold(self) -> bool:
        """Quickly, whether every name is still bound to the same object."""
        try:
            for read, expected in self._guards:
                if read() is not expected:
                    return False
        except (LookupError, AttributeError):
            return False
        return True

    def changed_since(self, before: Surroundings) -> set[Path]:
        paths = before.facts.keys() | self.facts.keys()
        return {p for p in paths if before.facts.get(p, _MISSING) != self.facts.get(p, _MISSING)}

    def numbers(self) -> tuple[tuple[CodeType, ...], list[Any]]:
        """The code that was found, and the facts about the Python numbers that it can read."""
        facts = self.facts.values()
        code = tuple(fact for fact in facts if isinstance(fact, CodeType))
        return code, [f for f in facts if type(f) is tuple and f[:1] in ((int,), (float,))]

    def _watch(self, path: Path, read: Callable[[], Any]) -> None:
        if path not in self._ignored:
            value = read()
            self._guards.append((read, value))
            self._pending.append((path, value))

    def _visit(self, path: Path, value: Any) -> None:
        if path in self._ignored:
            return
        if isinstance(value, PLAIN):
            self.facts[path] = type(value), repr(value)
            if isinstance(value, str) and "getattr" in self.names and value.isidentifier():
                self.names.add(value)
        elif id(value) in self._seen:
            self.facts[path] = self._seen[id(value)]
        else:
            self._seen[id(value)] = path
            self.facts[path] = self._explore(path, value)

    def _explore(self, path: Path, value: Any) -> Any:
        """Queues what `value` leads to, and returns the fact about it."""
        if isinstance(value, _CONTAINERS):
            if not _is_library(type(value).__module__):
                self._add_object(path, value)
            keys = list(value) if isinstance(value, _MAPPINGS) else range(len(value))
            if isinstance(keys, range):
                self._guards.append((lambda: len(value) == len(keys), True))
            else:
                self._guards.append((lambda: list(value) == keys, True))
            for key in keys[: _MOST_VALUES + 1]:
                self._watch((*path, key), functools.partial(operator.getitem, value, key))
            return type(value), tuple(keys[: _MOST_VALUES + 1])
        if isinstance(value, set):
            members = frozenset(value)
            self._guards.append((lambda: value == members, True))
            return members
        if isinstance(value, ModuleType | type):
            is_library = _is_library(getattr(value, "__module__", value.__name__))
            if not is_library and not hasattr(value, "_load_lazily"):
                self._add_object(path, value)
        elif callable(value) and op_of(value):
            pass
        elif isinstance(value, FunctionType):
            self._explore_function(path, value)
            return value.__code__
        elif isinstance(value, MethodType):
            self._pending += [((*path, "self"), value.__self__), ((*path, "()"), value.__func__)]
            return MethodType
        elif isinstance(value, functools.partial):
            self._pending.append(((*path, "()"), (value.func, value.args, value.keywords)))
        elif is_array(value):
            self.arrays.append(value)
            shape, dtype = getattr(value, "shape", ()), getattr(value, "dtype", "")
            return len(self.arrays), tuple(shape), str(dtype)
        elif isinstance(value, BuiltinFunctionType):
            if not isinstance(value.__self__, ModuleType):
                self._pending.append(((*path, "self"), value.__self__))
        elif not isinstance(value, np.ufunc):
            self.unpredictable |= type(value).__module__.startswith(("numpy.random", "random"))
            self._add_object(path, value)
        return _Identity(value)

    def _add_object(self, path: Path, value: object) -> None:
        if not isinstance(value, ModuleType | FunctionType):
            self.names |= _IMPLICIT
        self._objects.append((path, value, set()))

    def _explore_function(self, path: Path, function: FunctionType) -> None:
        if _is_library(function.__module__) and not hasattr(function, "__wrapped__"):
            return
        code, scope = function.__code__, function.__globals__
        names = _names_in(code)
        self.names |= names
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._watch((*path, name), functools.partial(_contents, cell))
        for name in sorted(names & scope.keys()):
            self._watch((*path, "global", name), functools.partial(scope.get, name, _MISSING))
        for name in _imports_in(code):
            self._watch((*path, "import", name), functools.partial(sys.modules.get, name))
        if function.__dict__:
            self._add_object(path, function)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch((*path, name), functools.partial(getattr, function, name))

    def _visit_attributes(self) -> None:
        for path, owner, done in self._objects:
            own, names = getattr(owner, "__dict__", ()), self.names
            instance = not isinstance(owner, type | ModuleType)
            if instance and names & _COMPUTES_NAMES and not isinstance(owner, Opaque):
                names = names | {name for name in own if isinstance(name, str)}
            for name in sorted(names - done):
                done.add(name)
                methods = _methods(owner, name)
                self._pending += [((*path, name, at), each) for at, each in enumerate(methods)]
                found = inspect.getattr_static(owner, name, _MISSING)
                if found is _MISSING and isinstance(owner, _CONTAINERS):
                    continue  # its `__getattr__` can only lead to its items
                computed = isinstance(found, property) or inspect.isroutine(found)
                stored = name in own and not isinstance(owner, type)
                if stored or (not computed and hasattr(owner, name)):
                    self._watch((*path, name), functools.partial(getattr, owner, name))

    def _guard_namespaces(self) -> None:
        """Sees a method being replaced, and an attribute appearing under a name that is read."""
        classes: dict[type, None] = {}
        namespaces = []
        for _, owner, _ in self._objects:
            if isinstance(owner, Opaque):
                continue
            kind = owner if isinstance(owner, type) else type(owner)
            classes |= dict.fromkeys(c for c in kind.__mro__ if not _is_library(c.__module__))
            if kind is not owner and hasattr(owner, "__dict__"):
                namespaces.append(vars(owner))
        for members in map(vars, classes):
            namespaces.append(members)
            for name in members.keys() & self.names:
                if inspect.isroutine(members[name]) or isinstance(members[name], property):
                    self._guards.append((functools.partial(members.get, name), members[name]))
        for members in namespaces:
            absent = self.names - members.keys()
            self._guards.append((functools.partial(members.keys().isdisjoint, absent), True))
