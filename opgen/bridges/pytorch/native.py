"""Introduces PyTorch to the C code, which then reads its tensors and borrows its threads.

Whatever cannot be found, or does not agree with a real tensor, is left out. Calls then take the
path through Python.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch

from opgen.bridges.pytorch import private
from opgen.ir import dtypes
from opgen.plan.encoding import pack
from opgen.runtime.native import loader

_TENSOR_WORDS, _STORAGE_WORDS = 26, 6  # that are searched, of a `TensorImpl` and a `StorageImpl`
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _may_be_forked() -> bool:
    """PyTorch's OpenMP hangs in a forked child, which may even be the first to import opgen."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return True


@cache
def _threads() -> Any:
    """An `OpgenThreads`, or None."""
    try:
        library = ctypes.CDLL(private.library)
        functions = library.torch_get_num_threads, library.torch_parallel_for
    except (OSError, AttributeError, RuntimeError):
        return None
    return (ctypes.c_uint64 * 3)(*map(_address, functions), 0 if _may_be_forked() else os.getpid())


def threads() -> int:
    return _address(_threads())


def _facts() -> bytes:
    """`torch.facts` in native/python/torch.c. It raises ValueError for an unknown layout."""
    with private.no_torch_function(), private.no_transforms():
        probe = torch.empty(1, dtype=torch.uint8, device="cpu")
        storage, keys = probe.untyped_storage(), private.dispatch_keys(probe).raw_repr()
        data, tensor_at, storage_at = probe.data_ptr(), *map(private.address_of, (probe, storage))
    if _words(id(probe) + object.__basicsize__, 1) != [tensor_at]:
        raise ValueError("a tensor's object does not begin with its handle")
    inside, owner = _words(tensor_at, _TENSOR_WORDS), _words(storage_at, _STORAGE_WORDS)
    places = [at for at in range(_STORAGE_WORDS - 2) if owner[at] == owner[at + 2] == data]
    replaceable = [inside.index(storage_at), *places] if len(places) == 1 else [0, 0]
    return pack([*private.plain_keys, private.inference_key, inside.index(keys), *replaceable])


def connect() -> bool:
    """Whether the dispatcher reads tensors from now on. A mode must not see the probe."""
    extension = loader.loaded_extension()
    if not extension or private.dispatch_modes():
        return False
    return _connect(extension, "ml_dtypes" in sys.modules)


@cache
def _connect(extension: Any, with_ml_dtypes: bool) -> bool:
    """ml_dtypes can take a second to import, so its types are added once a call has needed one."""
    try:
        symbols = private.library, private.WRAP_SYMBOL, private.THREAD_KEYS_SYMBOL
        facts = _facts()
    except (RuntimeError, ValueError):
        return False
    names = [n for n in dtypes.KINDS if with_ml_dtypes or n not in dtypes.FROM_ML_DTYPES]
    known = {f"aoti_torch_dtype_{name}": dtypes.to_numpy(name) for name in names}
    classes = torch.Tensor, torch.nn.Parameter
    asked = private.forward_level, private.profiling, private.current_stream, private.bump_versions
    given = *symbols, facts, threads(), known, *classes, *asked, private.frame_callback
    return bool(extension.connect_torch(*given))
