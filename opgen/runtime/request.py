"""What a back end is asked to do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opgen.caching import Memo
from opgen.codegen.code import Code
from opgen.ir.node import Node
from opgen.plan.call import Call
from opgen.plan.planner import Specialised
from opgen.runtime import overlap
from opgen.runtime.views import View


class Request(NamedTuple):
    call: Call
    specialised: Specialised
    code: Code
    arrays: dict[Node, Any]  # ndarrays and `View`s
    out: Sequence[Any]  # for each output, one of those or None
    seeds: Mapping[Node, int]
    memo: Memo[Any]  # the function's executables
    copy: Callable[[View, View], None]  # copies one device array to another, with a kernel

    def check_out(self, arrays: Sequence[overlap.Array | None]) -> None:
        names = [output.name for output in self.call.program.graph.outputs]
        overlap.check_outputs(self.call.name, names, arrays, self.specialised.outputs)
