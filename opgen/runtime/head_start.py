"""Makes the launches of a small first call from Python, while the executor is still compiling.

With an empty cache, that build takes twice as long as a kernel's. The executor is for threads and
for repeated calls, so only those wait for it.
"""

import atexit
import ctypes
from importlib import import_module
from typing import Any

import numpy as np

from opgen.runtime import executable
from opgen.runtime.executable import Device
from opgen.runtime.native import loader
from opgen.runtime.request import Request

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_SCRATCH_ALIGNMENT = 64  # as in native/pool.c

_served: list[executable.Executable] = []


def run(request: Request, device: Device) -> list[Any] | None:
    """The results, or None if the executor should run the call."""
    is_plain = not (request.rehearsal or request.lender) and all(a is None for a in request.out)
    if not (is_plain and loader.prepare()):
        return None
    found = executable.compiled(request, device, (*request.arrays.values(), *request.out))
    launches, build = found.plan.launches, loader.prepare()
    if not build or any(found is each for each in _served) or any(n.parallel for n in launches):
        return None
    if not _served:
        # The next process should find the executor in the cache. At exit this comes before
        # `processes.interrupt`, which was registered earlier.
        import_module("opgen.runtime.processes")
        atexit.register(build.join)
    _served.append(found)
    made = [layout and layout.on_host() for layout in found.layouts]
    addresses = [0 if a is None else a.ctypes.data for a in (*request.arrays.values(), *made)]
    ready = executable.evaluate(request, found, None)
    slots = executable.slots_of(request, ready, addresses)
    scratch = np.empty(max((n.scratch for n in launches), default=0) + _SCRATCH_ALIGNMENT, np.uint8)
    start = scratch.ctypes.data + -scratch.ctypes.data % _SCRATCH_ALIGNMENT
    for launch, kernel, words in executable.launches_of(ready, slots):
        _Kernel(kernel)(words.buffer_info()[0], 0, launch.tasks, start)
    return made[: len(request.out)]
