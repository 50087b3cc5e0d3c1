"""What a back end is asked to do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from opgen.caching import Memo
from opgen.codegen.code import Code
from opgen.ir.node import Node
from opgen.plan.call import Call
from opgen.plan.planner import Specialised
from opgen.runtime import overlap
from opgen.runtime.views import Layout, View


class Lender(Protocol):
    """A bridge that passes its own arrays off as ndarrays or `View`s, for one call."""

    threads: int  # the address of an `OpgenThreads`, or 0

    def owner(self, array: Any) -> Any:
        """The bridge's array that this one stands for, or None."""

    def empty(self, layout: Layout) -> Any:
        """An ndarray that stands for a new array of the bridge's."""


class Request(NamedTuple):
    call: Call
    specialised: Specialised
    code: Code
    arrays: dict[Node, Any]  # ndarrays and `View`s
    out: Sequence[Any]  # for each output, one of those or None
    seeds: Mapping[Node, int]
    memo: Memo[Any]  # the function's executables
    copy: Callable[[View, View], None]  # copies one device array to another, with a kernel
    lender: Lender | None = None
    rehearsal: bool = False  # for `op.each`: it is checked and planned, but writes to no `out`

    def check_out(self, arrays: Sequence[overlap.Array | None]) -> None:
        names = [output.name for output in self.call.program.graph.outputs]
        overlap.check_outputs(self.call.name, names, arrays, self.specialised.outputs)
