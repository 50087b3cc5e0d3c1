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
from collections.abc import Callable, Sequence
from pathlib import Path

from opgen.errors import BackendUnavailable, CompileError
from opgen.resources import TEMPLATES
from opgen.runtime.compiler import find_compiler
from opgen.runtime.executable import Device, DeviceKind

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


def build_library(key: Sequence[str], source: Callable[[], str], name: str) -> Path:
    """Return the host library that holds the kernel `name` of the CUDA text `source()`."""
    checks = _SANITIZED_FLAGS if _sanitizing() else _CHECKED_FLAGS
    return find_compiler().library(
        ["cuda-sim", _shim_digest(), name, *key],
        lambda: _wrap(source(), name),
        [*_COMMON_FLAGS, *_KERNEL_FLAGS, *checks],
    )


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


def _load(key: Sequence[str], source: Callable[[], str], name: str) -> int:
    # Loading such a library without ASan in the process would end the process.
    if _sanitizing() and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise BackendUnavailable(
            "OPGEN_SIM_SANITIZE needs ASan's library in the process. Start Python with "
            'LD_PRELOAD="$(g++ -print-file-name=libasan.so) '
            '$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0'
        )
    # ctypes never unloads a library, so the address stays valid.
    library = ctypes.CDLL(str(build_library(key, source, name)))
    return ctypes.addressof(ctypes.c_char.in_dll(library, "opgen_sim_kernel"))


@functools.cache
def device(*flags: str) -> Device:
    """Return the simulator, whose scheduler is compiled with `flags`."""
    scheduler = find_compiler().library(
        ["cuda-sim scheduler", _shim_digest()],
        lambda: '#include "scheduler.cpp"\n',
        [*_COMMON_FLAGS, *_SCHEDULER_FLAGS, *flags],
    )
    launch = ctypes.cast(ctypes.CDLL(str(scheduler)).opgen_sim_launch, ctypes.c_void_p)
    return Device(DeviceKind.SIMULATOR, _load, launch.value or 0)
