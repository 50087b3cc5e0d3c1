"""Finding nvcc and compiling with it. This needs no PyCUDA, driver or GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opgen.errors import BackendUnavailable, CompileError

_WHEELS = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")


def find_nvcc() -> Path:
    """Return the nvcc of CUDA_HOME, else that of NVIDIA's wheels, else the one on PATH."""
    for candidate in _candidates():
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate.absolute()
    wheels = " ".join(f"'nvidia-{wheel}==13.0.*'" for wheel in _WHEELS)
    raise BackendUnavailable(
        f"nvcc was not found. Set CUDA_HOME to a CUDA toolkit, or run `pip install {wheels}`."
    )


def nvcc_options(arch: str) -> list[str]:
    """Return the options of every kernel built for `arch`, such as "sm_90"."""
    # Without contraction a formula rounds as it does on the other back ends.
    return ["-std=c++17", "--fmad=false", "-w", f"-arch={arch}"]


def compile_cubin(source: str, arch: str) -> bytes:
    """Return the machine code that the `cuda` back end would load for `source` on `arch`."""
    command = [str(find_nvcc()), "--cubin", *nvcc_options(arch), "kernel.cu"]
    with tempfile.TemporaryDirectory(prefix="opgen-") as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        if done.returncode:
            output = (done.stdout + done.stderr).decode(errors="replace")
            raise CompileError(
                f"{' '.join(command)} exited with status {done.returncode}\n{output}"
            )
        return Path(folder, "kernel.cubin").read_bytes()


def _candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    for folder in sys.path:
        yield from sorted(Path(folder, "nvidia").glob("cu[0-9]*/bin/nvcc"), reverse=True)
    if found := shutil.which("nvcc"):
        yield Path(found)
