"""Counts the bytes that kernels load and store on `cuda-sim`, without asking the planner.

    (launch,) = moved(lambda: ops.elu(x))
    assert launch["x"] == Moved(read=x.nbytes, written=0, distinct_read=x.nbytes)

Kernels are compiled with `-fsanitize=thread`, which calls a function before every access, and those
functions are the ones below. They are not optimised, so each access in the source is one here.
With g++ there is one exception: a struct that a lambda takes by value straight from an array.
"""

import ctypes
import functools
import os
import subprocess
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from opgen.ir import dtypes
from opgen.plan.planner import Plan
from opgen.runtime import executable
from opgen.runtime.compiler import find_compiler
from opgen.runtime.cuda import simulator

_CALLBACKS = """
#include <stddef.h>
#include <string.h>

struct { size_t start, size, *ends, (*totals)[2]; char* seen; } arena;

static inline void note(const void* address, size_t bytes, int writes) {
  size_t at = (size_t)address - arena.start, buffer = 0;
  if (at >= arena.size) return;
  while (at >= arena.ends[buffer]) buffer++;
  arena.totals[buffer][writes] += bytes;
  if (!writes) memset(arena.seen + at, 1, bytes);
}

#define SIZED(kind, bytes) \\
  void __tsan_##kind##read##bytes(void* at) { note(at, bytes, 0); } \\
  void __tsan_##kind##write##bytes(void* at) { note(at, bytes, 1); }
#define ALL(kind) SIZED(kind, 1) SIZED(kind, 2) SIZED(kind, 4) SIZED(kind, 8) SIZED(kind, 16)
ALL() ALL(unaligned_)
void __tsan_read_range(void* at, size_t bytes) { note(at, bytes, 0); }
void __tsan_write_range(void* at, size_t bytes) { note(at, bytes, 1); }
void __tsan_init(void) {}

void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  note(from, bytes, 0), note(to, bytes, 1);
  return memcpy(to, from, bytes);
}
void* __tsan_memcpy(void*, const void*, size_t) __attribute__((alias("__wrap_memcpy")));
void* __tsan_memset(void* to, int byte, size_t bytes) {
  note(to, bytes, 1);
  return memset(to, byte, bytes);
}
"""
# g++ reports neither the copy that a builtin makes, nor a struct that a call takes by value from
# memory. The first becomes an ordinary call, and inlining makes the second an assignment.
_PRELUDE = """\
extern "C" void* __wrap_memcpy(void*, const void*, __SIZE_TYPE__) noexcept;
#define __builtin_memcpy __wrap_memcpy
#define inline inline __attribute__((always_inline))
#include "cuda_sim.h"
#undef __device__
#define __device__ __attribute__((always_inline))
"""
_GCC_FLAGS = ("--param=tsan-instrument-func-entry-exit=0",)
_CLANG_FLAGS = (
    *("-mllvm", "-tsan-instrument-func-entry-exit=0"),
    *("-mllvm", "-tsan-instrument-read-before-write", "-fno-sanitize-link-runtime"),
)
_PERIOD = 256  # A buffer keeps its address modulo this, so that its accesses keep their width.
_WORD = ctypes.c_size_t
_Launch = ctypes.CFUNCTYPE(ctypes.c_void_p, *[_WORD] * 6)  # `Simulate` in native/executor.c


class Moved(NamedTuple):
    read: int
    written: int
    distinct_read: int


class Measured(NamedTuple):
    result: Any  # what the call returned
    plans: list[Plan]  # that it ran
    launches: list[dict[str, Moved]]  # of all those plans, in order


@functools.cache
def _callbacks():
    path = find_compiler().library(["byte counter", _CALLBACKS], lambda: _CALLBACKS, ["-O2"], "c")
    return path, (_WORD * 5).in_dll(ctypes.CDLL(str(path)), "arena")


@functools.cache
def _flags():
    version = subprocess.check_output([*find_compiler().command, "--version"], text=True)
    return [
        *(*simulator._COMMON_FLAGS, *simulator._KERNEL_FLAGS, *simulator._CHECKED_FLAGS),
        *("-O0", "-fsanitize=thread", *(_CLANG_FLAGS if "clang" in version else _GCC_FLAGS)),
        *("-fno-plt", "-Wl,--wrap=memcpy", f"-Wl,--no-as-needed,{_callbacks()[0]}"),
    ]


def _load(key, source, name):
    path = find_compiler().library(
        ["counted", simulator._shim_digest(), _PRELUDE, name, *key],
        lambda: _PRELUDE + simulator._wrap(source(), name),
        _flags(),
    )
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "opgen_sim_kernel"))


@functools.cache
def device():
    """A simulator whose kernels report to the current `Arena`."""
    return executable.Device(executable.DeviceKind.SIMULATOR, _load, simulator.device().head[1])


class Arena:
    """Copies of some arrays, side by side: even those that shared memory are counted apart."""

    def __init__(self, arrays):
        self.names, starts, self.ends = list(arrays), [], np.zeros(len(arrays), np.uintp)
        end = 0
        for at, array in enumerate(arrays.values()):
            low, high = np.lib.array_utils.byte_bounds(array)
            first = end + (low - end) % _PERIOD
            starts.append(first + array.ctypes.data - low)
            self.ends[at] = end = first + max(high - low, 0) + _PERIOD
        room = np.zeros(end + _PERIOD, np.uint8)
        self.memory = room[-room.ctypes.data % _PERIOD :][:end]
        self.copies = {}
        for (name, array), start in zip(arrays.items(), starts):
            copy = np.ndarray(array.shape, array.dtype, self.memory, start, array.strides)
            copy[...] = array
            self.copies[name] = copy

    def count(self, launch):
        """Return what `launch()` does, and what it moved in each array."""
        totals = np.zeros((len(self.names), 2), np.uintp)
        seen, state = np.zeros(self.memory.size + _PERIOD, bool), _callbacks()[1]
        tables = (each.ctypes.data for each in (self.ends, totals, seen))
        state[:] = self.memory.ctypes.data, self.memory.size, *tables
        try:
            result = launch()
        finally:
            state[1] = 0
        distinct = (int(np.count_nonzero(part)) for part in np.split(seen, self.ends.astype(int)))
        rows = zip(self.names, totals.tolist(), distinct)
        return result, {name: Moved(*total, count) for name, total, count in rows}


def names_of(plan):
    """The key of each buffer: its name, which "#2", "#3"... follow if an earlier one has it too."""
    buffers = [*plan.inputs.values(), *filter(None, plan.outputs), *plan.temporaries]
    names = [buffer.name for buffer in buffers]
    counts = [names[: at + 1].count(name) for at, name in enumerate(names)]
    return {b: b.name if n == 1 else f"{b.name}#{n}" for b, n in zip(buffers, counts)}


def _array_at(address, buffer):
    size = dtypes.ITEM_BYTES[buffer.dtype]
    strides = tuple(size * stride for stride in buffer.strides or ())
    interface = {"shape": buffer.shape, "strides": strides, "typestr": f"=u{size}", "version": 3}
    interface["data"] = address, False
    return np.asarray(type("Memory", (), {"__array_interface__": interface})())


def measure(call):
    """Run `call()`, in which `cuda-sim` is the default back end."""
    plans, launches, run, counting = [], [], executable.run, device()
    simulate = _Launch(counting.head[1])

    def run_counted(request, ready, addresses):
        plan, kernels = ready.executable.plan, ready.executable.kernels
        assert ready.executable.device[:24] == executable.pack(counting.head), "not on cuda-sim"
        names, buffers = names_of(plan), [*plan.inputs.values(), *plan.outputs, *plan.temporaries]
        arrays = {names[each]: _array_at(at, each) for each, at in zip(buffers, addresses) if each}
        arena = Arena(arrays)

        @_Launch
        def launch(*arguments):
            problem, counts = arena.count(lambda: simulate(*arguments))
            launches.append(counts)
            return problem

        handle = ctypes.cast(launch, ctypes.c_void_p).value
        hooked = executable.pack([executable.DeviceKind.SIMULATOR, handle, False, *kernels])
        ready = ready._replace(executable=ready.executable._replace(device=hooked))
        run(request, ready, [arena.copies[names[b]].ctypes.data if b else 0 for b in buffers])
        for buffer in filter(None, plan.outputs):
            arrays[names[buffer]][...] = arena.copies[names[buffer]]
        plans.append(plan)

    with (
        mock.patch.dict(os.environ, OPGEN_BACKEND="cuda-sim"),
        mock.patch.object(simulator, "device", lambda: counting),
        mock.patch.object(executable, "run", run_counted),
    ):
        result = call()
    assert plans, "the call ran no plan on cuda-sim"
    return Measured(result, plans, launches)


def moved(call):
    """For each launch of `call()`, the bytes that it moved in each buffer of its plan."""
    return measure(call).launches
