"""What all stand-ins share. One stands for an array or a number while a function is traced."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np

from opgen import registry
from opgen.ir import build
from opgen.ir.graph import Check
from opgen.ir.node import Kind, Node
from opgen.runtime.function import tracing
from opgen.transforms.diagnostics import SourceLine, refuse, refuse_leak, users_line
from opgen.transforms.numpy_code.value_types import NumpyTypes

# Says what kind of array a value is: its class, or for a tensor its device.
Home = Any

_LOST = (
    "this update in place does not reach the caller's array, since a traced function changes "
    "nothing outside itself; return the new value instead"
)
_UNSHARED = (
    "this update in place does not reach another view of the same array, which is used later; "
    "compute a new value instead"
)


def intercept(*_: Any) -> NoReturn:
    """Reached only when a tracer meets an op with no trace under way."""
    refuse_leak()


registry.interceptors.insert(0, registry.Handler(__name__, "Tracer", __name__, "intercept"))


class Recorder(Protocol):
    """What tracers, and the calls on them, ask of their trace. `Trace` explains each member."""

    faithful: bool
    level: Level
    types: NumpyTypes
    examples: dict[Node, Any]
    known: dict[Node, Any]
    names: dict[Node, str]
    streams: list[Node]
    mapping: int
    tests_types: bool
    gave_pair: bool
    fleeting: str | None
    unwatched: str | None
    warnings: dict[SourceLine, str]

    @property
    def torch(self) -> Any: ...

    def wrap(self, node: Node, home: Home) -> Tracer: ...

    def lift(self, value: Any) -> Node: ...

    def constant(self, name: str, value: Any, kind: Kind) -> Node: ...

    def capture(self, value: Any, constant: bool = False) -> Node: ...

    def release(self, value: Any, copy: Any) -> None: ...

    def fresh_seed(self) -> Node: ...

    def require(self, check: Check) -> None: ...

    def example(self, node: Node) -> Any: ...

    def as_number(self, node: Node) -> Node: ...

    def jax_number(self, node: Node, kind: Kind) -> Node | None: ...

    def concretise(self, node: Node) -> Any: ...

    def pin(self, node: Node | None) -> Any: ...

    def elements(self, node: Node) -> Any: ...


class Level:
    """The extent of one transform's call of its function. Its tracers die with it."""

    def __init__(self, trace: Recorder) -> None:
        self.trace, self.closed = trace, False


@dataclass
class Storage:
    """What an array shares with its views."""

    outside: bool = False  # it is the caller's
    writes: int = 0
    written_at: SourceLine | None = None
    overwritten: Node | None = None  # what the view that was last written to held before


def home_of(values: Iterable[Any]) -> Home:
    """That of a result computed from `values`: any other library's wins over NumPy."""
    found: Home = np.ndarray
    for value in values:
        if isinstance(value, Tracer):
            home = value.home
        elif isinstance(value, list | tuple):
            home = home_of(value)
        else:
            home = value.device if hasattr(value, "__torch_function__") else type(value)
        if not isinstance(home, type):
            found = found if getattr(found, "type", "cpu") != "cpu" else home
        elif found is np.ndarray and hasattr(home, "ndim"):
            found = found if issubclass(home, np.ndarray | np.generic) else home
    return found


class Tracer:
    home: Home
    memory: Storage

    def __init__(self, node: Node, level: Level, home: Home) -> None:
        self.node, self.level, self.home = node, level, home
        self.memory, self._writes_seen = Storage(), 0

    @property
    def trace(self) -> Recorder:
        running: object = tracing.get()
        if self.level.closed or running is not self.level.trace:
            refuse_leak()
        return self.level.trace

    def read(self) -> Node:
        """The node, as something that the function computes with."""
        trace, memory = self.trace, self.memory
        if self._writes_seen != memory.writes and memory.written_at:
            trace.warnings.setdefault(memory.written_at, _UNSHARED)
        return self.node

    def share(self, memory: Storage) -> None:
        """Makes it a view of that memory."""
        self.memory, self._writes_seen = memory, memory.writes

    def write(self, node: Node) -> Tracer:
        """An update in place, which every other name for this very array sees."""
        trace, memory = self.trace, self.memory
        if memory.outside or self.level is not trace.level:
            trace.warnings[users_line()] = _LOST
        if self.level is not trace.level:  # `node` means nothing once the inner transform ends
            return trace.wrap(node, self.home)
        memory.writes, memory.written_at = memory.writes + 1, users_line()
        memory.overwritten, self.node, self._writes_seen = self.node, node, memory.writes
        return self

    def is_behind_only(self, view: object, part: Node) -> bool:
        """Whether all that it has missed is the update of `view`, its `part`, in `a[i] += b`."""
        memory = self.memory
        if not isinstance(view, Tracer) or view.memory is not memory:
            return False
        last = memory.writes == view._writes_seen == self._writes_seen + 1
        return last and memory.overwritten in (part, build.stop_gradient(part))

    def concrete(self, what: str, advice: str) -> Any:
        value = self.trace.concretise(self.node)
        if value is None:
            kind = "a float argument" if self.node.host else "a traced array"
            refuse(f"{what} needs the value of {kind}, which is not known while tracing", advice)
        return value

    def __bool__(self) -> bool:
        advice = "use np.where(condition, a, b) or torch.where, or a bool or int argument"
        return bool(self.concrete("branching", advice))

    def __index__(self) -> int:
        return int(
            self.concrete("an integer", "compute it outside the function and pass it as an int")
        )

    __int__ = __index__

    def __float__(self) -> float:
        return float(
            self.concrete("float(), or a function of `math`,", "use NumPy's function, or an op")
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        advice = "use ops, operators and the functions of the opdef language"
        if self.node.kind is Kind.INT and not self.node.host:
            advice += ". To index a table with it, pass the table as an argument"
        return np.array(self.concrete("this call", advice), dtype)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.concrete("round()", "use np.rint"), digits)

    def __copy__(self, memo: object = None) -> Tracer:
        return self.trace.wrap(self.read(), self.home)

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<traced {'number' if self.node.host else 'array'}>"

    def __hash__(self) -> int:
        """A size must find its entry in a set or a dict."""
        if self.node.host or self.node in self.trace.known:
            return hash(self.concrete("a set or dict look-up", "pass it as an int or a string"))
        return id(self)

    def __format__(self, spec: str) -> str:
        value = None if self.level.closed else self.trace.concretise(self.node)
        return repr(self) if value is None else format(value, spec)

    def __str__(self) -> str:
        return format(self, "")
