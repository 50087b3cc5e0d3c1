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

from opgen.errors import BackendUnavailable, CompileError, SettingError
from opgen.runtime import compiler
from opgen.runtime.native import threads

NO_MEMORY = 2  # a status of `opgen_run`

_SOURCES = Path(__file__).parent
# Each list is compiled as one unit, in this order, so that the headers are parsed once.
EXECUTOR_FILES = (
    "executor.h",
    *(f"{name}.c" for name in ("errors", "evaluate", "pool", "cuda", "executor", "together")),
)
_ADAPTER = (
    *("spares", "allocator", "ufuncs", "torch", "key", "route", "dispatcher", "shortcut"),
    *("each", "module"),
)
_EXTENSION_FILES = ("python/prelude.c", *EXECUTOR_FILES, *(f"python/{n}.c" for n in _ADAPTER))
_FLAGS = (
    *("-std=gnu11", "-O1", "-fno-plt", "-DNDEBUG", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-pthread", "-pipe", "-ldl"),
)
_DEFAULT_POOL_MB = 512

_library: ctypes.CDLL | None = None
_extension: ModuleType | None = None
_build: threading.Thread | None = None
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
        self.borrowed: Path | None = None  # a cached build, where the headers for one are missing

    def build(self) -> str:
        path = self.borrowed or compiler.library(self.key, lambda: self.source, self.flags, "c")
        return str(path)


def load() -> ctypes.CDLL:
    """Return the executor's functions, or raise BackendUnavailable."""
    global _library, _extension
    if _library is None:
        with _lock:
            if _library is None:
                _extension = _load_extension()
                _library = _load_executor()
    return _library


def available() -> bool:
    """Say whether the executor loads. A machine on which it does not is asked only once."""
    global _unavailable
    if _library is None and not _unavailable:
        try:
            load()
        except SettingError:
            raise
        except BackendUnavailable:
            _unavailable = True
    return _library is not None


def extension() -> ModuleType | None:
    """Return the adapter for CPython, which is in the cache or else needs Python's headers."""
    return _extension if _library or available() else None


def loaded_extension() -> ModuleType | None:
    """Return the adapter if it is loaded already."""
    return _extension


def prepare() -> threading.Thread | None:
    """Compile the executor in the background unless it is cached; give the thread while it runs."""
    global _prepared, _build
    if not _prepared and _library is None:
        _prepared = True
        _build = _start_build()
    return _build if _build and _build.is_alive() else None


def _start_build() -> threading.Thread | None:
    recipe = _extension_recipe() or _Recipe()
    if recipe.borrowed or not compiler.would_compile(recipe.key, recipe.flags, "c"):
        return None

    def fill_cache() -> None:
        # `load` waits on the cache for this build. If it fails, `load` repeats it and reports.
        with contextlib.suppress(BackendUnavailable, CompileError, OSError, KeyboardInterrupt):
            recipe.build()

    build = threading.Thread(target=fill_cache, name="opgen-compile", daemon=True)
    with contextlib.suppress(RuntimeError):  # No thread can start, so `load` does the work.
        build.start()
    return build


def _extension_recipe() -> _Recipe | None:
    """None if there are no headers to build it with, and the cache does not have it either."""
    python_headers, numpy_headers = _python_headers(), Path(np.get_include())
    flags = [f"-I{python_headers}", f"-I{numpy_headers}"]
    if sys.platform == "darwin":
        flags.append("-Wl,-undefined,dynamic_lookup")
    # Python keeps its ABI through the patches of a release. The extension asks for the API of
    # NumPy 2.0 whatever its headers are, and NumPy checks that when it is imported.
    abi = [importlib.machinery.EXTENSION_SUFFIXES[0], *map(str, sys.version_info[3:])]
    recipe = _Recipe(_EXTENSION_FILES, flags, *abi, np.__version__.partition(".")[0])
    if python_headers and (numpy_headers / "numpy" / "ndarrayobject.h").is_file():
        return recipe
    recipe.borrowed = compiler.borrow(recipe.key, recipe.flags, "c")
    return recipe if recipe.borrowed else None


def _python_headers() -> Path | None:
    # The usual place is tried first, because sysconfig takes milliseconds to answer.
    version = f"{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    folder = Path(sys.base_prefix, "include", f"python{version}")
    if not folder.is_dir():
        import sysconfig

        folder = Path(sysconfig.get_path("include"))
    return folder if (folder / "Python.h").is_file() else None


def _load_extension() -> ModuleType | None:
    recipe = _extension_recipe()
    if recipe is None:
        return None
    try:
        loader = importlib.machinery.ExtensionFileLoader("_opgen_native", recipe.build())
        spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
        module = loader.create_module(spec)
        module.__file__ = loader.path
        loader.exec_module(module)
    except (BackendUnavailable, CompileError, ImportError):
        return None
    module.set_pool_limit(*_pool_limit())
    return module


def _load_executor() -> ctypes.CDLL:
    """The extension holds the executor too."""
    try:
        library = ctypes.CDLL(_extension.__file__ if _extension else _Recipe().build())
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


def _pool_limit() -> tuple[int, bool]:
    """In bytes, and whether it is elastic, as python/spares.c describes."""
    setting = os.environ.get("OPGEN_POOL_MB", "").strip()
    if setting.isdecimal():
        return min(int(setting) << 20, sys.maxsize), False
    if setting:
        warnings.warn(f"ignoring OPGEN_POOL_MB={setting!r}: not a whole number", stacklevel=2)
    return _DEFAULT_POOL_MB << 20, True


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
