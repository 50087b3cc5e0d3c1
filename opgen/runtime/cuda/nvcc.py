"""Finding nvcc and compiling with it, directly or through PyCUDA. Neither needs a driver."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import cache
from opgen.runtime.compiler import file_identity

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


def unknown_arch(compiler: str, arch: str, known: Sequence[str]) -> ValueError:
    return ValueError(f"{compiler} does not know the arch {arch}; it has {', '.join(known)}")


class Nvcc:
    """nvcc, run directly."""

    name = "nvcc"

    def __init__(self) -> None:
        self.path = find_nvcc()
        self.description = str(self.path)

    def cubin(self, key: Sequence[str], source: Callable[[], str], arch: str) -> bytes:
        def build(target: Path) -> None:
            target.write_bytes(self.compile(source(), arch, "cubin"))

        full_key = [file_identity(self.path), *nvcc_options(arch), *key]
        return cache.fetch(full_key, ".cubin", build).read_bytes()

    def ptx(self, source: str, arch: str) -> str:
        try:
            return self.compile(source, arch, "ptx").decode()
        except CompileError:
            listed = subprocess.run([self.path, "--list-gpu-code"], capture_output=True, text=True)
            known = listed.stdout.split()
            if known and arch.rstrip("af") not in known:
                raise unknown_arch(str(self.path), arch, known) from None
            raise

    def compile(self, source: str, arch: str, output: str) -> bytes:
        """Return the "cubin" or the "ptx" of `source`."""
        command = [str(self.path), f"--{output}", *nvcc_options(arch), "kernel.cu"]
        with tempfile.TemporaryDirectory(prefix="opgen-") as folder:
            Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
            done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
            if done.returncode:
                log = (done.stdout + done.stderr).decode(errors="replace")
                raise CompileError(
                    f"{' '.join(command)} exited with status {done.returncode}\n{log}"
                )
            return Path(folder, f"kernel.{output}").read_bytes()


class PyCuda(Nvcc):
    """nvcc, run by PyCUDA."""

    name = "pycuda"

    def __init__(self) -> None:
        try:
            import pycuda
        except ImportError:
            raise BackendUnavailable(
                'PyCUDA is not installed: run `pip install "opgen[cuda]"`.'
            ) from None
        super().__init__()
        self.description = f"PyCUDA {pycuda.VERSION_TEXT} with {self.path}"

    def compile(self, source: str, arch: str, output: str) -> bytes:
        from pycuda.compiler import compile_plain

        options, nvcc = nvcc_options(arch), str(self.path)
        try:
            # PyCUDA's own cache runs the preprocessor on each hit, and its writes can tear.
            result: bytes = compile_plain(source, options, False, nvcc, None, target=output)
        except Exception:
            # PyCUDA's error is a class of `pycuda.driver`. Where there is no driver, it raises
            # ImportError instead, and loses the log. So nvcc is asked again.
            return super().compile(source, arch, output)
        return result


def _candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    for folder in sys.path:
        yield from sorted(Path(folder, "nvidia").glob("cu[0-9]*/bin/nvcc"), reverse=True)
    if found := shutil.which("nvcc"):
        yield Path(found)
