"""The `cuda` back end: one call on a GPU, on the caller's device, stream and allocator.

One array *leads*: the first of a library that opgen knows, else the first device array. Kernels run
on its stream, and results come from its library. A call on host arrays copies them both ways.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from opgen.plan.encoding import pack
from opgen.plan.terms import Buffer
from opgen.runtime import executable
from opgen.runtime.cuda import driver, results, without_executor
from opgen.runtime.cuda.driver import Gpu, Memory, check, cuda
from opgen.runtime.executable import Ready
from opgen.runtime.fast_path import Trail
from opgen.runtime.native import loader
from opgen.runtime.numpy_backend import deliver
from opgen.runtime.request import Request
from opgen.runtime.views import DEFAULT_STREAM, ArrayLibrary, Layout, Made, View, ghost

_FILLS = {1: cuda.cuMemsetD8Async, 2: cuda.cuMemsetD16Async, 4: cuda.cuMemsetD32Async}
_STAGED = ArrayLibrary(results.empty)  # the copies of host arrays


def _ordinal(view: View) -> int | None:
    if view.device is not None or 0 in view.shape:
        return view.device
    ordinal, context = driver.locate(view.pointer)
    if context and context != driver.get_gpu(ordinal).context:
        raise ValueError(
            "a device array belongs to a private CUDA context, and opgen uses the primary one: "
            "import pycuda.autoprimaryctx in place of pycuda.autoinit, "
            "or call retain_primary_context() in place of make_context()"
        )
    return ordinal


def _ordinals(request: Request, views: Sequence[View]) -> list[int]:
    """The device of the arrays, unless none of them has one."""
    inputs = [each for each in request.arrays.values() if type(each) is not View and each.ndim]
    outputs = [each for each in request.out if each is not None and type(each) is not View]
    if views and (inputs or outputs):
        raise TypeError(
            f"a host array of shape {[*inputs, *outputs][0].shape} is mixed with device arrays: "
            "copy it to the device first"
        )
    driver.start()
    found = list(dict.fromkeys(each for each in map(_ordinal, views) if each is not None))
    if len(found) > 1:
        raise ValueError(
            f"the arrays are on different devices, cuda:{found[0]} and cuda:{found[1]}: "
            "copy them to one"
        )
    return found


def _scratch(gpu: Gpu, leader: View | None, layout: Layout) -> View:
    """Memory for a dense copy of an input, which lasts for the call."""
    shape, dtype, strides, size = layout
    stream = (leader and leader.stream) or DEFAULT_STREAM
    if leader and leader.library.serves_temporaries:
        owner, pointer, _ = leader.library.empty(gpu, leader, layout)
    else:
        pointer = (owner := Memory(gpu, size, stream)).pointer
    return View(owner, _STAGED, pointer, shape, strides, dtype, True, gpu.ordinal, stream)


def _upload(gpu: Gpu, leader: View | None, host: np.ndarray[Any, Any]) -> View:
    """A broadcast axis is sent once, and gaps not at all."""
    dense = host[(*(slice(None if stride else 1) for stride in host.strides), ...)]
    dense = dense if dense.flags.forc else dense.copy(order="K")
    view = _scratch(gpu, leader, Layout.of(dense.shape, dense.dtype, dense.strides))
    if not host.ndim:  # A copy from pageable memory may block the host, and cannot be captured.
        data, size = host.tobytes(), min(host.nbytes, 4)
        for at in range(0, len(data), size):
            word = int.from_bytes(data[at : at + size], "little")
            check(_FILLS[size](view.pointer + at, word, 1, view.stream), "store a scalar")
    elif dense.size:
        check(cuda.cuMemcpyHtoD(view.pointer, dense.ctypes.data, dense.nbytes), "copy an array")
    strides = tuple(new if old else 0 for old, new in zip(host.strides, dense.strides))
    return view._replace(shape=host.shape, strides=strides)


def _find(
    request: Request,
    gpu: Gpu,
    leader: View | None,
    inputs: dict[Any, View],
    out: Sequence[View | None],
) -> Ready:
    """It first copies each input that the plan would overwrite too soon, and plans for the copy."""
    ready = executable.find(request, gpu, (*inputs.values(), *out))
    if not any(out):
        return ready
    ghosts = {node: ghost(view) for node, view in inputs.items()}
    nodes = executable.endangered(ready, ghosts, [view and ghost(view) for view in out])
    for node in nodes:
        copy = _scratch(gpu, leader, Layout.of(inputs[node].shape, inputs[node].dtype))
        request.copy(inputs[node], copy)
        inputs[node] = request.arrays[node] = copy
    return _find(request, gpu, leader, inputs, out) if nodes else ready


def run(request: Request) -> tuple[list[Any], Trail | None]:
    out = [each if type(each) is View else None for each in request.out]
    request.check_out([ghost(view) if view else each for view, each in zip(out, request.out)])
    views = [each for each in (*request.arrays.values(), *out) if type(each) is View]
    ordinals = _ordinals(request, views)
    gpu = driver.get_gpu(ordinals[0] if ordinals else driver.current_ordinal())
    leader = min(views, key=lambda view: view.library.foreign, default=None)
    library = leader.library if leader else _STAGED
    empty: Callable[..., Made] = functools.partial(library.empty, gpu)
    waits = any(view.library.blind for view in out if view)

    def trail() -> Trail | None:
        # The dispatcher uploads no host scalar, and finds the device by the arrays.
        repeatable = ordinals and all(type(each) is View for each in request.arrays.values())
        return Trail(request, ready, leader, empty, waits) if repeatable else None

    with gpu:
        inputs = {
            node: each if type(each) is View else _upload(gpu, leader, each)
            for node, each in request.arrays.items()
        }
        ready = _find(request, gpu, leader, inputs, out)
        if request.rehearsal:
            return [], trail()
        layouts = ready.executable.layouts
        if not library.serves_temporaries:
            layouts = layouts[: len(out)] + [None] * len(layouts[len(out) :])
        buffers = [(view.array, view.pointer, view.stream) for view in inputs.values()]
        for layout, view in zip_longest(layouts, out):
            given = view and (view.array, view.pointer, view.stream)
            buffers.append(given or (empty(leader, layout) if layout else (None, 0, None)))
            if not given and buffers[-1][1] % Buffer.ALIGNMENT:
                raise RuntimeError(
                    f"{request.call.name}: the arrays' allocator must give memory "
                    f"that is aligned to {Buffer.ALIGNMENT} bytes"
                )
        addresses = [pointer for _, pointer, _ in buffers]
        own = (leader and leader.stream) or DEFAULT_STREAM
        streams = list(dict.fromkeys([own, *(stream for *_, stream in buffers if stream)]))
        if loader.available():
            executable.run(request, ready, addresses, pack([waits, len(streams), *streams]))
        else:
            without_executor.run(request, ready, addresses, gpu, streams, waits)
    made = [array for array, _, _ in buffers[len(inputs) :][: len(out)]]
    if leader is None:
        return deliver([each and each.get() for each in made], request.out), None
    return made, trail()
