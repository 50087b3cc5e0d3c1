"""Choosing what compiles CUDA source. No compiler needs a driver or a GPU.

Each has a `name` and a `description`, and for an `arch` such as "sm_90" gives the `ptx` of a
source, or its `cubin` for cuModuleLoadData. That is cached on disk under a key of the caller's.
"""

import contextlib
import os

from opgen.errors import BackendUnavailable
from opgen.runtime.cuda.nvcc import Nvcc, PyCuda
from opgen.runtime.cuda.nvrtc import Nvrtc, find_nvrtc

_SETTING = "OPGEN_CUDA_COMPILER"


def find_cuda_compiler() -> Nvcc | Nvrtc:
    """Return what OPGEN_CUDA_COMPILER names, else PyCUDA if it and nvcc are here, else NVRTC."""
    name = os.environ.get(_SETTING, "").strip()
    if name == "nvrtc":
        return find_nvrtc()
    if name not in ("", "pycuda"):
        raise BackendUnavailable(f"{_SETTING} must be pycuda or nvrtc, not {name!r}")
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
