"""Compiling with NVRTC, which needs no driver, toolkit, CUDA header or host compiler."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import cache
from opgen.runtime.compiler import file_identity
from opgen.runtime.cuda.nvcc import NVRTC_HEADERS as _HEADERS
from opgen.runtime.cuda.nvcc import cubin_key, nvcc_options, unknown_arch


class Nvrtc:
    """The NVRTC that cuda.bindings uses.

    That is the one that PyTorch or CuPy has loaded, else a wheel's, else Conda's or the system's.
    PyTorch and cuda.pathfinder, which CuPy uses too, load it with the library of its built-ins.
    """

    name = "nvrtc"

    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc
            from cuda.pathfinder import load_nvidia_dynamic_lib

            library = Path(load_nvidia_dynamic_lib("nvrtc").abs_path or "")
        except (ImportError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise BackendUnavailable(
                f'NVRTC is not installed: run `pip install "opgen[nvrtc]"`. ({cause})'
            ) from None
        self._api = nvrtc
        major, minor = self._call("Version")
        # NVRTC's own cache starts the driver, and CUDA is then lost to any child that is forked.
        self._own_options = ["--no-cache"] if (major, minor) >= (12, 9) else []
        self._archs: list[int] = sorted(*self._call("GetSupportedArchs"))
        self._headers = {
            path.name: path.read_text("utf-8") for path in sorted(_HEADERS.glob("*.h"))
        }
        self.description = f"NVRTC {major}.{minor} ({library})"
        self._maker = "\0".join([self.description, file_identity(library), *self._headers.values()])

    def cubin(self, key: Sequence[str], source: Callable[[], str], arch: str) -> bytes:
        """Return machine code for `arch`, or for a GPU that is too new, PTX for the driver."""
        number = _number(arch)
        if number < self._archs[0]:
            raise BackendUnavailable(
                f"{self.description} compiles for sm_{self._archs[0]} and later, and this GPU is "
                f"{arch}. Use CUDA 12's NVRTC or nvcc, with no later one installed beside it."
            )
        output, options = "CUBIN", nvcc_options(arch)
        if number not in self._archs:
            earlier = max(n for n in self._archs if n < number)
            output, options = "PTX", nvcc_options(f"compute_{earlier}")

        def build(target: Path) -> None:
            target.write_bytes(self._compile(source(), options, output))

        return cache.fetch(cubin_key(key, arch), ".cubin", build, self._maker).read_bytes()

    def ptx(self, source: str, arch: str) -> str:
        if _number(arch) not in self._archs:
            raise unknown_arch(self.description, arch, [f"sm_{n}" for n in self._archs])
        options = nvcc_options(arch.replace("sm_", "compute_"))
        return self._compile(source, options, "PTX").rstrip(b"\0").decode()

    def _compile(self, source: str, options: Sequence[str], output: str) -> bytes:
        names = [name.encode() for name in self._headers]
        texts = [text.encode() for text in self._headers.values()]
        (program,) = self._call(
            "CreateProgram", source.encode(), b"kernel.cu", len(names), texts, names
        )
        try:
            words = [option.encode() for option in (*options, *self._own_options)]
            (status,) = self._api.nvrtcCompileProgram(program, len(words), words)
            if status:
                log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                if status.name == "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE":
                    raise BackendUnavailable(
                        f"{self.description} was loaded without its built-ins. Add their folder "
                        f"to LD_LIBRARY_PATH.\n{log}"
                    )
                raise CompileError(
                    f"{self.description} with {' '.join(options)} gave {status.name}\n{log}"
                )
            return self._read(program, output)
        finally:
            self._call("DestroyProgram", program)

    def _read(self, program: object, what: str) -> bytes:
        """Return one of the program's products. A text ends in a NUL."""
        buffer = bytearray(*self._call(f"Get{what}Size", program))
        self._call(f"Get{what}", program, buffer)
        return bytes(buffer)

    def _call(self, name: str, *arguments: object) -> list[Any]:
        status, *results = getattr(self._api, f"nvrtc{name}")(*arguments)
        if status:
            raise CompileError(f"nvrtc{name} gave {status.name}")
        return list(results)


@functools.cache
def find_nvrtc() -> Nvrtc:
    """Return this process's NVRTC, or raise BackendUnavailable with what to install."""
    return Nvrtc()


def _number(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))
