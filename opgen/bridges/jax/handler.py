"""Compiles the FFI handler of runtime/native/xla.c, registers it with XLA, and answers it."""

from __future__ import annotations

import atexit
import ctypes
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from opgen.bridges.jax import plans
from opgen.bridges.jax.sites import Supplied
from opgen.errors import BackendUnavailable
from opgen.ir import dtypes
from opgen.runtime import compiler
from opgen.runtime.native import loader

TARGET = "opgen"  # the name of the custom call
_PLATFORMS = {"cpu": "opgen_xla_cpu", "CUDA": "opgen_xla_cuda"}
_EXECUTOR, _HANDLER = (Path(loader.__file__).with_name(name) for name in ("executor.h", "xla.c"))
_FLAGS = ("-std=gnu11", "-O2", "-fno-strict-aliasing", "-pthread", "-ldl")

_lock = threading.Lock()
_prepared: set[str] = set()  # the digests of the calls that `prepare` has bound


def _add(binding: bytes) -> int:
    address: int | None = load().opgen_xla_add(binding, len(binding))
    if not address:
        raise MemoryError("opgen: out of memory")
    return address


def _array(address: int | None, like: Supplied) -> np.ndarray[Any, Any]:
    """One of XLA's buffers. An array that gives only its shape has none."""
    hollow = np.broadcast_to(np.zeros((), dtypes.to_numpy(like.dtype)), like.shape)
    if not address:
        return hollow
    memory = (ctypes.c_char * hollow.nbytes).from_address(address)
    return np.ndarray(like.shape, hollow.dtype, memoryview(memory))


def _run_in_python(custom: plans.CustomCall, words: Sequence[int], buffers: Any) -> None:
    """The default back end warns, and uses NumPy."""
    addresses = dict(zip(custom.taken, buffers[: len(custom.taken)]))
    given = [
        _array(addresses.get(at), each) if type(each) is Supplied and not each.number else each
        for at, each in enumerate(custom.values)
    ]
    results = zip(custom.run(given, words, None), filter(None, custom.outputs))
    for at, (result, like) in enumerate(results, len(addresses)):
        if result.size:
            _array(buffers[at], like)[...] = result


def _resolve(
    start: int, length: int, ordinal: int, numbers: Any, buffers: Any, message: int, room: int
) -> int:
    """`Resolve` of xla.c. It runs on one of XLA's threads, which can take no exception."""
    try:
        text = ctypes.string_at(start, length).decode()
        custom = plans.read(text)
        words = numbers[: len(custom.numbers)]
        try:
            return _add(plans.bind(custom, text, ordinal, words))
        except BackendUnavailable:
            if ordinal != plans.ON_CPU or not custom.falls_back:
                raise
        _run_in_python(custom, words, buffers)
        return 0
    except BaseException as problem:
        said = (str(problem) or repr(problem)).encode(errors="replace")[: room - 1]
        said = said.decode(errors="ignore").encode() + b"\0"  # with no half of a character
        ctypes.memmove(message, said, len(said))
        return 0


_RESOLVER = ctypes.CFUNCTYPE(
    c_void_p, c_void_p, c_size_t, c_int64, POINTER(c_uint64), POINTER(c_void_p), c_void_p, c_size_t
)(_resolve)


@cache
def _registered() -> ctypes.CDLL:
    executor = loader.load()
    # The header goes in as text, so that the cache's key does not depend on where JAX is installed.
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    source = "".join(path.read_text("utf-8") for path in (_EXECUTOR, header, _HANDLER))
    library = ctypes.CDLL(str(compiler.library(["xla", source], lambda: source, _FLAGS, "c")))
    library.opgen_xla_add.argtypes, library.opgen_xla_add.restype = [c_char_p, c_size_t], c_void_p
    math = getattr(executor, "opgen_numpy_math", None)  # only the CPython extension has it
    library.opgen_xla_connect(
        executor.opgen_evaluate, executor.opgen_run, executor.opgen_error, math
    )
    library.opgen_xla_set_resolver(_RESOLVER)
    atexit.register(library.opgen_xla_set_resolver, None)
    for platform, name in _PLATFORMS.items():
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library[name]), platform)
    return library


def load() -> ctypes.CDLL:
    """Registers the handler once, or raises BackendUnavailable."""
    with _lock:
        return _registered()


def prepare(custom: plans.CustomCall, text: str) -> None:
    """Binds a call on the CPU ahead of its first run, which then needs no Python."""
    load()
    if custom.is_static and (digest := text.partition(":")[0]) not in _prepared:
        _add(plans.bind(custom, text, plans.ON_CPU, ()))
        _prepared.add(digest)
