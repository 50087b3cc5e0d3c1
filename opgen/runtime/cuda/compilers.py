"""Choosing what compiles CUDA source. No compiler needs a driver or a GPU.

Each has a `name` and a `description`, and for an `arch` such as "sm_90" gives the `ptx` of a
source, or its `cubin` for cuModuleLoadData. That is cached on disk under a key of the caller's.
"""

import os

from opgen.errors import BackendUnavailable
from opgen.runtime.cuda.nvcc import Nvcc, PyCuda
from opgen.runtime.cuda.nvrtc import Nvrtc, find_nvrtc


def find_cuda_compiler() -> Nvcc | Nvrtc:
    """Return what OPGEN_CUDA_COMPILER names, else PyCUDA if it and nvcc are here, else NVRTC."""
    name = _named()
    if name == "nvrtc":
        return find_nvrtc()
    if name == "pycuda":
        try:
            return PyCuda()
        except BackendUnavailable as problem:
            raise BackendUnavailable(
                f"OPGEN_CUDA_COMPILER is pycuda, but {problem} "
                'Or unset it, and run `pip install "opgen[nvrtc]"`.'
            ) from None
    if name:
        raise BackendUnavailable(f"OPGEN_CUDA_COMPILER must be pycuda or nvrtc, not {name!r}")
    try:
        return PyCuda()
    except BackendUnavailable:
        return find_nvrtc()


def find_ptx_compiler() -> Nvcc | Nvrtc:
    """Return `find_cuda_compiler()`, or where none is installed and none is named, a bare nvcc."""
    try:
        return find_cuda_compiler()
    except BackendUnavailable as problem:
        if _named():
            raise
        try:
            return Nvcc()
        except BackendUnavailable:
            raise problem from None


def _named() -> str:
    return os.environ.get("OPGEN_CUDA_COMPILER", "").strip()
