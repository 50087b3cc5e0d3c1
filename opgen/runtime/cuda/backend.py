"""The `cuda` and `cuda-sim` back ends: one plan and one text, on whichever device a session has."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from opgen.bridges.device_arrays import View, describe, is_device_array
from opgen.ir import dtypes
from opgen.ir.node import Node
from opgen.plan.call import byte_strides
from opgen.plan.planner import Plan
from opgen.plan.terms import Buffer
from opgen.runtime import overlap
from opgen.runtime.cuda.session import Kernel, Session, open_session
from opgen.runtime.numpy_backend import deliver
from opgen.runtime.request import Patches, Request, endangered, plan_slots

_MAX_PARAMS = 4096  # bytes
_MASK = 2**64 - 1


class _Launch(NamedTuple):
    kernel: Kernel
    grid: int
    block: tuple[int, int]
    words: list[int]
    patches: Patches
    packer: struct.Struct


class Compiled(NamedTuple):
    plan: Plan
    allocations: list[tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...]] | None]
    launches: list[_Launch]
    values: list[Node]


def _compile(request: Request, plan: Plan, session: Session) -> Compiled:
    made: list[Buffer | None] = [*plan.outputs, *plan.temporaries]
    values, patches = plan_slots(plan, request.call.program.graph.seeds)
    code, launches = request.code, []
    for each, pairs in zip(plan.launches, patches):
        if 8 * len(each.params.words) > _MAX_PARAMS:
            raise ValueError(
                f"{request.name}: too many operands and unmergeable axes for one CUDA kernel; "
                "make the inputs contiguous, or fuse less"
            )
        source = partial(code.source, each.variant, "cuda")
        kernel = session.device.compile(code.key(each.variant, "cuda"), source, code.kernel_name)
        words = [word & _MASK for word in each.params.words]
        packer = struct.Struct(f"{len(words)}Q")
        launches.append(_Launch(kernel, each.tasks, each.block, words, pairs, packer))
    allocations = [
        (b.shape, dtypes.to_numpy(b.dtype), byte_strides(b)) if b else None for b in made
    ]
    return Compiled(plan, allocations, launches, values)


def _key(
    request: Request, session: Session, views: dict[Node, View], out: Sequence[View | None]
) -> object:
    strides = [view and view.strides for view in (*views.values(), *out)]
    return session.device, request.call.structure, *strides


def _compiled(
    request: Request, session: Session, views: dict[Node, View], out: Sequence[View | None]
) -> Compiled:
    def make() -> Compiled:
        strides = {node: view.strides for node, view in views.items()}
        given = [view.strides if view else None for view in out]
        return _compile(request, request.call.plan("cuda", strides, given), session)

    found: Compiled = request.memo.get(_key(request, session, views, out), make)
    return found


def find_compiled(request: Request, session: Session) -> Compiled | None:
    """What a call on device arrays, with no `out`, has just run."""
    views = {node: session.view(array) for node, array in request.arrays.items()}
    found: Compiled | None = request.memo.peek(_key(request, session, views, request.out))
    return found


def _device_out(request: Request) -> list[View | None]:
    """The `out` arrays that kernels write to. Host arrays get a copy of the result instead."""
    views = [describe(each) if is_device_array(each) else None for each in request.out]
    if any(each is not None for each in request.out):
        request.check_out([overlap.ghost(v) if v else each for v, each in zip(views, request.out)])
    return views


def _copy_endangered(
    request: Request, plan: Plan, views: dict[Node, View], out: Sequence[View | None]
) -> bool:
    from opgen.runtime.function import copier

    ghosts = {node: overlap.ghost(view) for node, view in views.items()}
    nodes = endangered(plan, ghosts, [overlap.ghost(view) if view else None for view in out])
    for node in nodes:
        name = dtypes.name_of(views[node].dtype) or ""
        (request.arrays[node],) = copier(name).run([request.arrays[node]])
    return bool(nodes)


def launch(
    request: Request,
    compiled: Compiled,
    session: Session,
    pointers: list[int],
    out: Sequence[View | None],
    values: list[int],
) -> list[Any]:
    """Allocates and launches. Returns the new results, and None in the place of each of `out`."""
    if request.seeds and request.specialised.draws and session.capturing:
        raise RuntimeError(
            f"{request.name} draws random numbers, and a CUDA graph would replay one mask "
            "for ever; call it outside the capture"
        )
    slots, handles = pointers.copy(), []
    for allocation, view in zip_longest(compiled.allocations, out):
        handle, pointer = session.empty(*allocation) if allocation and not view else (None, 0)
        handles.append(handle)
        slots.append(view.pointer if view else pointer)
    slots += values
    for kernel, grid, block, fixed, patches, packer in compiled.launches:
        words = fixed.copy()
        for word, slot in patches:
            words[word] = (words[word] + slots[slot]) & _MASK
        session.launch(kernel, grid, block, packer.pack(*words))
    outputs = handles[: len(request.out)]
    return [None if handle is None else session.result(handle) for handle in outputs]


def run(request: Request, backend: str) -> list[Any]:
    out = _device_out(request)
    arrays = request.arrays
    everything = [*arrays.values(), *(each for each in request.out if each is not None)]
    with open_session(backend, everything) as session:
        views = {node: session.view(array) for node, array in arrays.items()}
        compiled = _compiled(request, session, views, out)
        if any(out) and _copy_endangered(request, compiled.plan, views, out):
            views = {node: session.view(array) for node, array in arrays.items()}
            compiled = _compiled(request, session, views, out)
        pointers = [view.pointer for view in views.values()]
        made = launch(request, compiled, session, pointers, out, request.words(compiled.values))
    results = [given if view else each for given, view, each in zip(request.out, out, made)]
    return deliver(results, request.out)
