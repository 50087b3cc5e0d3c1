"""Compiling and loading the C runtime: a CPython extension, or else its thread pool alone."""

import contextlib
import ctypes
import importlib.machinery
import os
import sys
import threading
import warnings
from pathlib import Path
from types import ModuleType

import numpy as np

from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime.compiler import Compiler, find_compiler
from opgen.runtime.cpu import threads

_SOURCES = Path(__file__).with_name("native_src")
# Each list is compiled as one unit, in this order, so that the headers are parsed once.
_POOL_FILES = ("pool", "program")
_EXTENSION_FILES = ("prelude", *_POOL_FILES, "allocator", "runner", "key", "dispatcher", "module")
_FLAGS = ("-std=gnu11", "-O1", "-DNDEBUG", "-fno-strict-aliasing", "-pthread", "-pipe")
_DEFAULT_POOL_MB = 512

_runtime: ModuleType | ctypes.CDLL | None = None
_prepared = False
_lock = threading.RLock()


class _Recipe:
    """One way to build the runtime."""

    def __init__(self, names: tuple[str, ...], flags: list[str], abi: list[str]) -> None:
        self.source = "".join(
            f'#line 1 "{name}.c"\n{(_SOURCES / f"{name}.c").read_text("utf-8")}' for name in names
        )
        self.flags = [*_FLAGS, *flags]
        self.key = ["runtime", *abi, self.source]

    def build(self, compiler: Compiler) -> str:
        return str(compiler.library(self.key, lambda: self.source, self.flags, "c"))


def load() -> ModuleType | ctypes.CDLL:
    """Return the extension, or where that cannot be built, the pool as a ctypes library."""
    global _runtime
    with _lock:
        if _runtime is None:
            compiler = find_compiler()
            _runtime = _load_extension(compiler) or _load_pool(compiler)
        return _runtime


def loaded_extension() -> ModuleType | None:
    """Return the extension if it is loaded already."""
    return _runtime if isinstance(_runtime, ModuleType) else None


def prepare() -> None:
    """Start compiling the runtime in the background, unless it is cached."""
    global _prepared
    if _prepared or _runtime is not None:
        return
    compiler = find_compiler()
    recipe = _extension_recipe() or _pool_recipe()
    _prepared = True
    if compiler.cached(recipe.key, recipe.flags, "c"):
        return

    # A fork while the thread was importing these would leave them locked in the child.
    for module in ("shlex", "shutil", "subprocess", "tempfile"):
        importlib.import_module(module)

    def fill_cache() -> None:
        # `load` waits on the cache for this build. If it fails, `load` repeats it and reports.
        with contextlib.suppress(BackendUnavailable, CompileError, OSError):
            recipe.build(compiler)

    with contextlib.suppress(RuntimeError):  # No thread can start, so `load` does the work.
        threading.Thread(target=fill_cache, name="opgen-compile").start()


def _pool_recipe() -> _Recipe:
    return _Recipe(_POOL_FILES, [], [])


def _extension_recipe() -> _Recipe | None:
    python_headers, numpy_headers = _python_headers(), Path(np.get_include())
    if not python_headers or not (numpy_headers / "numpy" / "ndarrayobject.h").is_file():
        return None
    flags = [f"-I{python_headers}", f"-I{numpy_headers}"]
    if sys.platform == "darwin":
        flags.append("-Wl,-undefined,dynamic_lookup")
    abi = [sys.version, importlib.machinery.EXTENSION_SUFFIXES[0], np.__version__]
    return _Recipe(_EXTENSION_FILES, flags, abi)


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
        extension = loader.create_module(spec)
        loader.exec_module(extension)
    except (CompileError, ImportError):
        return None
    extension.set_pool_limit(_pool_limit())
    threads.attach_pool(extension.set_threads)
    return extension


def _load_pool(compiler: Compiler) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(_pool_recipe().build(compiler))
    except (CompileError, OSError) as error:
        raise BackendUnavailable(
            "The cpu back end could not build its thread pool. Install a compiler for this machine "
            f"with the C library's headers (`apt install g++`).\n{error}"
        ) from error
    library.opgen_run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p]
    library.opgen_set_threads.restype = None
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
