"""Choosing what compiles CUDA source. No compiler needs a driver or a GPU.

Each has a `name` and a `description`, and for an `arch` such as "sm_90" gives the `ptx` of a
source, or its `cubin` for cuModuleLoadData. That is cached on disk under a key of the caller's.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from opgen.errors import BackendUnavailable
from opgen.runtime import shipped
from opgen.runtime.cuda.nvcc import Nvcc, PyCuda, cubin_key
from opgen.runtime.cuda.nvrtc import Nvrtc, find_nvrtc

T = TypeVar("T")

_SETTING = "OPGEN_CUDA_COMPILER"


def load_kernel(
    key: Sequence[str], source: Callable[[], str], name: str, arch: str, load: Callable[[bytes], T]
) -> T:
    """Return `load` of a cubin, from this machine's compiler or from another's cache.

    `load` raises OSError if the driver refuses it.
    """
    key = [name, *key]

    def own() -> T:
        compiler = find_cuda_compiler()
        image = compiler.cubin(key, source, arch)
        try:
            return load(image)
        except OSError as refusal:
            raise BackendUnavailable(
                f"The NVIDIA driver refused a kernel from {compiler.description}: {refusal}. If "
                "that compiler is newer than the driver, update the driver or install an older "
                "compiler."
            ) from None

    def borrowed(path: Path) -> T:
        return load(path.read_bytes())

    _named()  # A misspelt name is an error even where the cache would serve.
    first, label = shipped.comes_first(_SETTING), shipped.Label.of("cuda", arch, name)
    return shipped.obtain(cubin_key(key, arch), ".cubin", own, borrowed, first, label)


def _named() -> str:
    name = os.environ.get(_SETTING, "").strip()
    if name not in ("", "pycuda", "nvrtc"):
        raise BackendUnavailable(f"{_SETTING} must be pycuda or nvrtc, not {name!r}")
    return name


def find_cuda_compiler() -> Nvcc | Nvrtc:
    """Return what OPGEN_CUDA_COMPILER names, else PyCUDA if it and nvcc are here, else NVRTC."""
    if (name := _named()) == "nvrtc":
        return find_nvrtc()
    try:
        return PyCuda()
    except BackendUnavailable as problem:
        if name:
            advice = 'Or unset it, and run `pip install "opgen[nvrtc]"`.'
            raise BackendUnavailable(f"{_SETTING} is pycuda, but {problem} {advice}") from None
    return find_nvrtc()


def find_ptx_compiler() -> Nvcc | Nvrtc:
    """Return `find_cuda_compiler()`, or where none is installed and none is named, a bare nvcc."""
    try:
        return find_cuda_compiler()
    except BackendUnavailable:
        with contextlib.suppress(BackendUnavailable):
            if not os.environ.get(_SETTING, "").strip():
                return Nvcc()
        raise


def find_quickest_compiler() -> Nvcc | Nvrtc:
    """For many kernels at once: NVRTC, unless it is missing or another is named."""
    with contextlib.suppress(BackendUnavailable):
        if not _named():
            return find_nvrtc()
    return find_ptx_compiler()
