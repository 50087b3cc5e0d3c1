"""Choosing what compiles CUDA source. No compiler needs a driver or a GPU."""

import os
from collections.abc import Callable, Sequence
from typing import Protocol

from opgen.errors import BackendUnavailable
from opgen.runtime.cuda.nvcc import Nvcc, PyCuda
from opgen.runtime.cuda.nvrtc import find_nvrtc


class CudaCompiler(Protocol):
    """An `arch` is a name such as "sm_90". Source that is refused raises CompileError."""

    name: str
    description: str
    """One phrase, with the version and the path of the program or library."""

    def cubin(self, key: Sequence[str], source: Callable[[], str], arch: str) -> bytes:
        """Return an image of `source()` for cuModuleLoadData. `key` must determine the source.

        `source` is called only if the cache on disk lacks the image.
        """

    def ptx(self, source: str, arch: str) -> str:
        """Return the PTX of `source`. An `arch` that the compiler lacks raises ValueError."""


def find_cuda_compiler() -> CudaCompiler:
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


def find_ptx_compiler() -> CudaCompiler:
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
