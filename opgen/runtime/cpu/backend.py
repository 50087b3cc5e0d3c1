"""The `cpu` back end: compiles a plan's kernels and hands them to the native runner."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from opgen.codegen.code import Code
from opgen.ir import dtypes
from opgen.ir.node import Node
from opgen.plan.call import byte_strides
from opgen.plan.launch import Variant
from opgen.plan.planner import Plan
from opgen.plan.terms import Buffer
from opgen.runtime.binding import is_plain
from opgen.runtime.compiler import find_compiler
from opgen.runtime.cpu import native
from opgen.runtime.numpy_backend import deliver
from opgen.runtime.request import Request, endangered, plan_slots

# No contraction into FMAs: a value must not depend on which loop computed it.
FLAGS = (
    *("-std=c++17", "-O2", "-march=native", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-exceptions", "-fno-strict-aliasing"),
)

_addresses: dict[tuple[str, ...], int] = {}


class Compiled(NamedTuple):
    """The runner's buffers are the inputs, the outputs, and then the temporaries."""

    plan: Plan
    runner: native.Runner
    values: list[Node]


def _kernel(code: Code, variant: Variant) -> int:
    key = tuple(code.key(variant, "cpu"))
    if key not in _addresses:
        path = find_compiler().library(key, lambda: code.source(variant, "cpu"), FLAGS)
        function = getattr(ctypes.CDLL(str(path)), code.kernel_name)
        _addresses[key] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return _addresses[key]


def _allocation(buffer: Buffer | None) -> native.Allocation | None:
    if buffer is None:
        return None
    return native.Allocation(buffer.shape, dtypes.to_numpy(buffer.dtype), byte_strides(buffer))


def _compile(request: Request, plan: Plan, given: Sequence[object]) -> Compiled:
    find_compiler()
    native.prepare()
    values, patches = plan_slots(plan, request.call.program.graph.seeds)
    launches = [
        native.Launch(
            _kernel(request.code, each.variant),
            tuple(each.params.words),
            pairs,
            each.tasks,
            each.parallel,
            each.scratch,
        )
        for each, pairs in zip(plan.launches, patches)
    ]
    fresh = [buffer if strides is None else None for buffer, strides in zip(plan.outputs, given)]
    allocations = map(_allocation, [*[None] * len(plan.inputs), *fresh, *plan.temporaries])
    return Compiled(plan, native.make_runner(list(allocations), launches), values)


def compiled(request: Request, out: Sequence[Any]) -> Compiled:
    strides = {node: array.strides for node, array in request.arrays.items()}
    given = [None if array is None else array.strides for array in out]
    found: Compiled = request.memo.get(
        ("cpu", request.call.structure, *strides.values(), *given),
        lambda: _compile(request, request.call.plan("cpu", strides, given), given),
    )
    return found


def run(request: Request) -> list[Any]:
    arrays, out = request.arrays, request.out
    if writes := any(array is not None for array in out):
        request.check_out(out)
        out = [array if array is not None and is_plain(array) else None for array in out]
    plan, runner, values = compiled(request, out)
    if writes and (nodes := endangered(plan, arrays, out)):
        arrays |= {node: arrays[node].copy(order="K") for node in nodes}
        plan, runner, values = compiled(request, out)
    buffers = runner(
        [*arrays.values(), *out, *[None] * len(plan.temporaries)], request.words(values)
    )
    return deliver(buffers[len(arrays) : len(arrays) + len(out)], request.out)
