"""Where a benchmark runs: how arrays get there, how time is read, and what a plain copy is."""

from __future__ import annotations

import importlib.util
import math
import os
import platform
import sys
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import opgen
from opgen.ir import dtypes
from opgen.runtime.backends import probe
from opgen.runtime.cache import cache_dir
from opgen.runtime.function import copier
from opgen.tools.bench.timing import Thunk, wall_clock


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def to_tensor(array: Any, device: str) -> Any:
    """A copy in PyTorch's own memory, which is aligned as PyTorch likes it."""
    import torch

    if array.dtype.name in dtypes.FROM_ML_DTYPES:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(device, copy=True)
    return torch.from_numpy(array).to(device, copy=True)


class Host:
    backend = "cpu"
    torch_device = "cpu"
    peers: tuple[str, ...] = ("numpy", "torch", "compile", "jax", "onnxruntime")

    def __init__(self, threads: int) -> None:
        self.threads = threads
        # Compiled peers outlive the process, and compile in it: a pool of workers would compete.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_dir() / "inductor"))
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        opgen.set_num_threads(threads)

    def confine(self) -> None:
        """Keeps the process to as many cores as threads. JAX sizes its pools by that, once."""
        os.environ["PJRT_NPROC"] = str(self.threads)
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0), key=lambda core: (_is_sibling(core), core))
            os.sched_setaffinity(0, cores[: self.threads])

    def describe(self) -> str:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        return f"{names[0] if names else platform.machine()}, {self.threads} threads"

    def put(self, array: Any) -> Any:
        """The array as opgen is given it."""
        return array

    def wait(self) -> None:
        """Returns when all queued work is done."""

    def clock(self, call: Thunk, count: int) -> float:
        return wall_clock(call, count)

    def copies(self, size: int) -> dict[str, Thunk]:
        """The ways to copy `size` bytes into memory that is mapped already."""
        source = np.ones(size // 4, np.float32)
        target = np.ones_like(source)
        identity = partial(copier("float32").entry.call, source, None, "cpu", None)
        found: dict[str, Thunk] = {"numpy": partial(np.copyto, target, source), "opgen": identity}
        if torch := sys.modules.get("torch"):
            found["torch"] = partial(torch.from_numpy(target).copy_, torch.from_numpy(source))
        return found


def _is_sibling(core: int) -> bool:
    """Whether this is a second hardware thread of a core."""
    path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    return path.exists() and int(path.read_text().replace("-", ",").split(",")[0]) != core


class Gpu(Host):
    """Everything runs on the default stream, and is timed there by events."""

    backend = "cuda"

    def confine(self) -> None:
        pass

    def describe(self) -> str:
        return probe("cuda").partition(";")[0]

    def event(self) -> Any:
        raise NotImplementedError

    def clock(self, call: Thunk, count: int) -> float:
        start, end = self.event(), self.event()
        call()  # keeps the device busy while the first timed call is being launched
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def wait(self) -> None:
        end = self.event()
        end.record()
        end.synchronize()


class TorchGpu(Gpu):
    """opgen is given tensors, so that every contender allocates from PyTorch's cache."""

    torch_device = "cuda"
    peers = ("torch", "compile")

    def put(self, array: Any) -> Any:
        return to_tensor(array, self.torch_device)

    def event(self) -> Any:
        return sys.modules["torch"].cuda.Event(enable_timing=True)

    def copies(self, size: int) -> dict[str, Thunk]:
        import torch

        source = torch.ones(size // 4, dtype=torch.float32, device=self.torch_device)
        return {"device": partial(torch.empty_like(source).copy_, source)}


class TorchGraphs(TorchGpu):
    """Times replays of a CUDA graph, which leaves out the host's share of a small call."""

    _CALLS = 20  # in one graph

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._graphs: dict[Thunk, Any] = {}

    def clock(self, call: Thunk, count: int) -> float:
        import torch

        if call not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for _ in range(self._CALLS):
                    call()
            self._graphs[call] = graph
        replays = math.ceil(count / self._CALLS)
        return super().clock(self._graphs[call].replay, replays) * count / (replays * self._CALLS)


def _cuda(name: str, *arguments: Any) -> Any:
    """Calls the driver, and returns the function's result, if it has one."""
    from opgen.runtime.cuda.driver import check, cuda

    return check(getattr(cuda, name)(*arguments), f"run {name}")


class _DeviceArray:
    """A contiguous copy of a host array."""

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self.pointer = int(_cuda("cuMemAlloc", max(array.nbytes, 1)))
        weakref.finalize(self, _cuda, "cuMemFree", self.pointer).atexit = False
        if array.size:
            _cuda("cuMemcpyHtoD", self.pointer, array.ravel().view(np.uint8), array.nbytes)
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.pointer, False),
            "stream": 1,
            "version": 3,
        }


class _Event:
    def __init__(self) -> None:
        self.handle = _cuda("cuEventCreate", 0)
        weakref.finalize(self, _cuda, "cuEventDestroy", self.handle).atexit = False

    def record(self) -> None:
        _cuda("cuEventRecord", self.handle, 0)

    def synchronize(self) -> None:
        _cuda("cuEventSynchronize", self.handle)

    def elapsed_time(self, end: _Event) -> float:
        return float(_cuda("cuEventElapsedTime", self.handle, end.handle))


class DriverGpu(Gpu):
    """For a host whose PyTorch has no CUDA: there are no peers, only the copy."""

    peers = ()

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        _cuda("cuInit", 0)
        _cuda("cuCtxSetCurrent", _cuda("cuDevicePrimaryCtxRetain", _cuda("cuDeviceGet", 0)))

    def put(self, array: Any) -> Any:
        return _DeviceArray(array)

    def event(self) -> Any:
        return _Event()

    def copies(self, size: int) -> dict[str, Thunk]:
        source, target = (_DeviceArray(np.ones(size, np.uint8)) for _ in range(2))
        return {
            "device": lambda: _cuda("cuMemcpyDtoDAsync", target.pointer, source.pointer, size, 0)
        }


def open_device(backend: str, threads: int) -> Host:
    """Raises BackendUnavailable for `cuda` without a GPU."""
    if backend == "cpu":
        return Host(threads)
    probe("cuda")
    if installed("torch"):
        import torch

        if torch.cuda.is_available():
            return TorchGpu(threads)
    return DriverGpu(threads)


def to_host(array: Any, step: int) -> Any:
    """Every `step`th element of any library's array, in C order, as float64."""
    if hasattr(array, "detach"):
        return array.detach().reshape(-1)[::step].double().cpu().numpy()
    if interface := getattr(array, "__cuda_array_interface__", None):
        memory = np.empty(math.prod(array.shape) * array.dtype.itemsize, np.uint8)
        _cuda("cuCtxSynchronize")
        if memory.size:
            _cuda("cuMemcpyDtoH", memory, int(interface["data"][0]), memory.size)
        array = np.ndarray(array.shape, array.dtype, memory, strides=interface.get("strides"))
    return np.asarray(array).reshape(-1)[::step].astype(np.float64)
