"""`cuda-sim`: CUDA source compiled for the host, and run by templates/cuda/sim/scheduler.cpp.

With OPGEN_SIM_SANITIZE=1 kernels are built with ASan and UBSan, and the process must have been
started with ASan's library preloaded.
"""

import ctypes
import functools
import hashlib
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from opgen.bridges.device_arrays import View, is_device_array
from opgen.errors import BackendUnavailable, CompileError
from opgen.resources import TEMPLATES
from opgen.runtime.compiler import find_compiler
from opgen.runtime.cuda.interface import Device, Kernel, Session, host_empty

_SHIM = TEMPLATES / "cuda" / "sim"
_COMMON_FLAGS = (
    "-std=c++17",
    "-pipe",
    "-w",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    f"-I{_SHIM}",
)
# Fibers return on another stack, which a hardware shadow stack would refuse.
_SCHEDULER_FLAGS = ("-O2", *(["-fcf-protection=none"] if os.uname().machine == "x86_64" else []))
_KERNEL_FLAGS = ("-O1", "-ffp-contract=off", "-fno-math-errno")
_CHECKED_FLAGS = (
    "-fsanitize=alignment",
    "-fsanitize-recover=alignment",
    # Linking with libm alone is quicker, and leaves nothing in .bss beside shared memory.
    "-nostdlib" if sys.platform == "linux" else "-fno-sanitize-link-runtime",
)
_SANITIZED_FLAGS = (
    "-DOPGEN_SIM_SANITIZE",
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    *(["-nostartfiles"] if sys.platform == "linux" else []),
)
_NAN_BYTE = 0xFF  # Repeated, it is a NaN in all four float types.


def build_library(key: Sequence[str], source: Callable[[], str], name: str) -> Path:
    """Return the host library that holds the kernel `name` of the CUDA text `source()`."""
    checks = _SANITIZED_FLAGS if _sanitizing() else _CHECKED_FLAGS
    return find_compiler().library(
        ["cuda-sim", _shim_digest(), name, *key],
        lambda: _wrap(source(), name),
        [*_COMMON_FLAGS, *_KERNEL_FLAGS, *checks],
    )


def build_scheduler(*flags: str) -> Path:
    """Return the library that launches what `build_library` builds."""
    return find_compiler().library(
        ["cuda-sim scheduler", _shim_digest()],
        lambda: '#include "scheduler.cpp"\n',
        [*_COMMON_FLAGS, *_SCHEDULER_FLAGS, *flags],
    )


def describe_simulator() -> str:
    """Say what the simulator compiles with, having built its scheduler with it."""
    _simulator()
    return f"CUDA source on the host, compiled with {' '.join(find_compiler().command)}"


def _sanitizing() -> bool:
    return os.environ.get("OPGEN_SIM_SANITIZE", "0") not in ("", "0")


@functools.cache
def _shim_digest() -> str:
    files = [Path(__file__), *sorted(_SHIM.iterdir())]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _wrap(text: str, name: str) -> str:
    declaration = re.search(
        rf"__global__\s+void\s+(?:__launch_bounds__\s*\(([^;{{]*?)\)\s*)?{re.escape(name)}\s*\(",
        text,
    )
    if declaration is None:
        raise CompileError(f"the source defines no `__global__ void {name}`")
    return (
        f'#include "cuda_sim.h"\nnamespace {{\n#line 1 "{name}.cu"\n{text}\n}}\n'
        f"OPGEN_SIM_EXPORT({name}, {declaration[1] or 1024})\n"
    )


class _HostKernel(Kernel):
    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name)
        # ctypes never unloads a library, so the address stays valid.
        exported = ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "opgen_sim_kernel")
        self.address = ctypes.addressof(exported)


class Simulator(Device):
    """The host as a device that runs one kernel at a time."""

    def __init__(self, scheduler: Path) -> None:
        super().__init__()
        self._launch = ctypes.CDLL(str(scheduler)).opgen_sim_launch
        self._launch.restype = ctypes.c_char_p
        self._launch.argtypes = [
            ctypes.c_void_p,
            *[ctypes.c_longlong] * 3,
            ctypes.c_char_p,
            ctypes.c_size_t,
        ]

    def _load(self, key: Sequence[str], source: Callable[[], str], name: str) -> Kernel:
        # Loading such a library without ASan in the process would end the process.
        if _sanitizing() and not hasattr(ctypes.CDLL(None), "__asan_init"):
            raise BackendUnavailable(
                "OPGEN_SIM_SANITIZE needs ASan's library in the process. Start Python with "
                'LD_PRELOAD="$(g++ -print-file-name=libasan.so) '
                '$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0'
            )
        return _HostKernel(name, build_library(key, source, name))

    def run(self, kernel: Kernel, grid: int, block: tuple[int, int], params: bytes) -> None:
        """Run `kernel` to its end, or raise RuntimeError for what CUDA does not allow."""
        with _running:
            error = self._launch(
                cast(_HostKernel, kernel).address, grid, *block, params, len(params)
            )
            if error:
                raise RuntimeError(f"cuda-sim: kernel {kernel.name}: {error.decode()}")


# The scheduler's state and each kernel's shared memory are static.
_running = threading.Lock()
_simulators: list[Simulator] = []


def _unlock_after_fork() -> None:
    global _running
    _running = threading.Lock()


os.register_at_fork(after_in_child=_unlock_after_fork)


def _simulator() -> Simulator:
    if not _simulators:
        _simulators.append(Simulator(build_scheduler()))  # Racing threads all take the first.
    return _simulators[0]


class SimulatorSession(Session):
    """Runs kernels on host arrays where they lie."""

    device: Simulator

    def __init__(self, arrays: Sequence[object]) -> None:
        if any(map(is_device_array, arrays)):
            raise TypeError(
                "the back end 'cuda-sim' runs on host arrays: copy device arrays to the host, "
                "or use 'cuda'"
            )
        self.device = _simulator()
        self._alive: list[object] = []

    def __exit__(self, *exception: object) -> None:
        self._alive.clear()

    @property
    def capturing(self) -> bool:
        return False

    def view(self, array: object) -> View:
        host = np.asarray(array)
        self._alive.append(host)
        return View(host.ctypes.data, host.shape, host.strides, host.dtype, host.flags.writeable)

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> tuple[object, int]:
        array, memory = host_empty(shape, np.dtype(dtype), strides)
        memory.fill(_NAN_BYTE)
        self._alive.append(array)
        return array, memory.ctypes.data

    def launch(self, kernel: Kernel, grid: int, block: tuple[int, int], params: bytes) -> None:
        self.device.run(kernel, grid, block, params)

    def result(self, handle: object) -> object:
        return handle
