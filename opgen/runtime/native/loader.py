"""Compiles and loads the executor: inside a CPython extension, or else alone."""

import contextlib
import ctypes
import importlib.machinery
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime.compiler import Compiler, find_compiler
from opgen.runtime.native import threads

NO_MEMORY = 2  # a status of `opgen_run`

_SOURCES = Path(__file__).parent
# Each list is compiled as one unit, in this order, so that the headers are parsed once.
EXECUTOR_FILES = (
    "executor.h",
    *(f"{name}.c" for name in ("errors", "evaluate", "pool", "cuda", "executor", "together")),
)
_ADAPTER = ("allocator", "ufuncs", "torch", "key", "route", "dispatcher", "each", "module")
_EXTENSION_FILES = ("python/prelude.c", *EXECUTOR_FILES, *(f"python/{n}.c" for n in _ADAPTER))
_FLAGS = (
    *("-std=gnu11", "-O1", "-DNDEBUG", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-pthread", "-pipe", "-ldl"),
)
_DEFAULT_POOL_MB = 512

_library: ctypes.CDLL | None = None
_extension: ModuleType | None = None
_prepared = _unavailable = False
_lock = threading.RLock()


class _Recipe:
    """One way to build the executor."""

    def __init__(
        self, names: Sequence[str] = EXECUTOR_FILES, flags: Sequence[str] = (), *abi: str
    ) -> None:
        self.source = "".join(
            f'#line 1 "{name}"\n{(_SOURCES / name).read_text("utf-8")}' for name in names
        )
        self.flags = [*_FLAGS, *flags]
        self.key = ["runtime", *abi, self.source]

    def build(self, compiler: Compiler) -> str:
        return str(compiler.library(self.key, lambda: self.source, self.flags, "c"))


def load() -> ctypes.CDLL:
    """Return the executor's functions, or raise BackendUnavailable."""
    global _library, _extension
    if _library is None:
        with _lock:
            if _library is None:
                compiler = find_compiler()
                _extension = _load_extension(compiler)
                _library = _load_executor(compiler)
    return _library


def available() -> bool:
    """Say whether the executor loads. A machine on which it does not is asked only once."""
    global _unavailable
    if _library is None and not _unavailable:
        try:
            load()
        except BackendUnavailable:
            _unavailable = True
    return _library is not None


def extension() -> ModuleType | None:
    """Return the adapter for CPython, which needs a compiler and Python's headers."""
    return _extension if _library or available() else None


def loaded_extension() -> ModuleType | None:
    """Return the adapter if it is loaded already."""
    return _extension


def prepare() -> None:
    """Start compiling the executor in the background, unless it is cached."""
    global _prepared
    if _prepared or _library is not None:
        return
    _prepared = True
    try:
        compiler = find_compiler()
    except BackendUnavailable:
        return
    recipe = _extension_recipe() or _Recipe()
    if compiler.cached(recipe.key, recipe.flags, "c"):
        return

    def fill_cache() -> None:
        # `load` waits on the cache for this build. If it fails, `load` repeats it and reports.
        with contextlib.suppress(BackendUnavailable, CompileError, OSError, KeyboardInterrupt):
            recipe.build(compiler)

    with contextlib.suppress(RuntimeError):  # No thread can start, so `load` does the work.
        threading.Thread(target=fill_cache, name="opgen-compile", daemon=True).start()


def _extension_recipe() -> _Recipe | None:
    python_headers, numpy_headers = _python_headers(), Path(np.get_include())
    if not python_headers or not (numpy_headers / "numpy" / "ndarrayobject.h").is_file():
        return None
    flags = [f"-I{python_headers}", f"-I{numpy_headers}"]
    if sys.platform == "darwin":
        flags.append("-Wl,-undefined,dynamic_lookup")
    abi = [sys.version, importlib.machinery.EXTENSION_SUFFIXES[0], np.__version__]
    return _Recipe(_EXTENSION_FILES, flags, *abi)


def _python_headers() -> Path | None:
    # The usual place is tried first, because sysconfig takes milliseconds to answer.
    version = f"{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    folder = Path(sys.base_prefix, "include", f"python{version}")
    if not folder.is_dir():
        import sysconfig

        folder = Path(sysconfig.get_path("include"))
    return folder if (folder / "Python.h").is_file() else None


def _load_extension(compiler: Compiler) -> ModuleType | None:
    recipe = _extension_recipe()
    if recipe is None:
        return None
    try:
        loader = importlib.machinery.ExtensionFileLoader("_opgen_native", recipe.build(compiler))
        spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
        module = loader.create_module(spec)
        module.__file__ = loader.path
        loader.exec_module(module)
    except (CompileError, ImportError):
        return None
    module.set_pool_limit(_pool_limit())
    return module


def _load_executor(compiler: Compiler) -> ctypes.CDLL:
    """The extension holds the executor too."""
    try:
        library = ctypes.CDLL(_extension.__file__ if _extension else _Recipe().build(compiler))
    except (CompileError, OSError) as error:
        raise BackendUnavailable(
            "opgen could not build its executor. Install a compiler for this machine "
            f"with the C library's headers (`apt install g++`).\n{error}"
        ) from error
    library.opgen_run.argtypes = [ctypes.c_void_p] * 4
    library.opgen_error.restype = ctypes.c_char_p
    library.opgen_set_threads.restype = library.opgen_borrow_threads.restype = None
    library.opgen_borrow_threads.argtypes = [ctypes.c_void_p]
    threads.attach_pool(library.opgen_set_threads)
    return library


def _pool_limit() -> int:
    setting = os.environ.get("OPGEN_POOL_MB", "").strip()
    if setting.isdecimal():
        return min(int(setting) << 20, sys.maxsize)
    if setting:
        warnings.warn(f"ignoring OPGEN_POOL_MB={setting!r}: not a whole number", stacklevel=2)
    return _DEFAULT_POOL_MB << 20


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
