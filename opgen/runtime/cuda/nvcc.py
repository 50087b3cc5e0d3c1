"""Finding nvcc and compiling with it, directly or through PyCUDA. Neither needs a driver."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from opgen import scratch
from opgen.errors import BackendUnavailable, CompileError
from opgen.resources import TEMPLATES
from opgen.runtime import cache, processes
from opgen.runtime.compiler import file_identity

NVRTC_HEADERS = TEMPLATES / "cuda" / "nvrtc"  # in place of the toolkit's
_WHEELS = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
# PyCUDA's own cache runs the preprocessor on each hit, and its writes can tear, so it is off.
_PYCUDA = """
import os, pathlib, sys
path, nvcc, output, *options = sys.argv[1:]
sys.path[:] = path.split(os.pathsep)
from pycuda.compiler import compile_plain
source = pathlib.Path("kernel.cu").read_text()
result = compile_plain(source, options, False, nvcc, None, target=output)
pathlib.Path(f"kernel.{output}").write_bytes(result)
"""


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


def cubin_key(key: Sequence[str], arch: str) -> list[str]:
    """Return the cache's key of a kernel for `arch`, which is the same for every compiler."""
    headers = [path.read_text("utf-8") for path in sorted(NVRTC_HEADERS.glob("*.h"))]
    return [*nvcc_options(arch), *headers, *key]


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
            self._compile_in(target.parent, source(), arch, "cubin").replace(target)

        maker = file_identity(self.path)
        return cache.fetch(cubin_key(key, arch), ".cubin", build, maker).read_bytes()

    def ptx(self, source: str, arch: str) -> str:
        try:
            return self.compile(source, arch, "ptx").decode()
        except CompileError:
            with cache.temporary() as folder:
                status, listed = processes.run([str(self.path), "--list-gpu-code"], folder)
            known = [] if status else listed.split()
            if known and arch.rstrip("af") not in known:
                raise unknown_arch(str(self.path), arch, known) from None
            raise

    def compile(self, source: str, arch: str, output: str) -> bytes:
        """Return the "cubin" or the "ptx" of `source`."""
        with cache.temporary() as folder:
            return self._compile_in(folder, source, arch, output).read_bytes()

    def _compile_in(self, folder: Path, source: str, arch: str, output: str) -> Path:
        (folder / "kernel.cu").write_text(source, encoding="utf-8")
        for command in self._commands(arch, output):
            status, log = processes.run(command, folder, inside=True)
            if status == 0 and (result := folder / f"kernel.{output}").is_file():
                # On a full disk nvcc cuts its files short, and still reports success.
                scratch.require_room(folder)
                return result
        raise CompileError(f"{' '.join(command)} exited with status {status}\n{log}")

    def _commands(self, arch: str, output: str) -> Iterator[list[str]]:
        """The ways to compile kernel.cu, in the order in which they are tried."""
        yield [str(self.path), f"--{output}", *nvcc_options(arch), "kernel.cu"]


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

    def _commands(self, arch: str, output: str) -> Iterator[list[str]]:
        # PyCUDA gets a Python of its own, since in this one nothing could stop the nvcc that it
        # starts, or remove its files. A program that embeds Python may have none to start.
        if os.path.basename(sys.executable or "").startswith("python"):
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            arguments = [path, str(self.path), output, *nvcc_options(arch)]
            yield [sys.executable, "-X", "utf8", "-c", _PYCUDA, *arguments]
        # PyCUDA's error is a class of `pycuda.driver`. Where there is no driver, it raises
        # ImportError instead, and loses the log. So nvcc is asked again.
        yield from super()._commands(arch, output)


def _candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    for folder in sys.path:
        yield from sorted(Path(folder, "nvidia").glob("cu[0-9]*/bin/nvcc"), reverse=True)
    if found := shutil.which("nvcc"):
        yield Path(found)
