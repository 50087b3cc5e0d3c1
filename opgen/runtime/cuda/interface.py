"""All that the CUDA back ends need of a device: compile, allocate, copy and launch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opgen.bridges.device_arrays import View


class Kernel:
    """A compiled `__global__` function, which sessions of its own device can launch."""

    def __init__(self, name: str) -> None:
        self.name = name


class Device(ABC):
    """A GPU, or the simulator. There is one object for each, for the life of the process."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, ...], Kernel] = {}

    def compile(self, key: Sequence[str], source: Callable[[], str], name: str) -> Kernel:
        """Return the kernel `name` of `source()`, which `key` must determine.

        `source` is called only if neither memory nor disk has the kernel. A session must be open.
        """
        full_key = (name, *key)
        if kernel := self._kernels.get(full_key):
            return kernel
        return self._kernels.setdefault(full_key, self._load(full_key, source, name))

    @abstractmethod
    def _load(self, key: Sequence[str], source: Callable[[], str], name: str) -> Kernel: ...


class Session(ABC):
    """One call's use of a device. Only `view` of a device array works outside the `with` block.

    Pointers from `view` and `empty` stay valid for all the kernels launched in the block.
    """

    device: Device

    def __enter__(self) -> "Session":
        return self

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @property
    @abstractmethod
    def capturing(self) -> bool:
        """Whether launches are being recorded into a CUDA graph."""

    @abstractmethod
    def view(self, array: object) -> View:
        """Return memory that kernels can read, holding `array`.

        A host array may be copied, so the strides may differ from its own.
        """

    @abstractmethod
    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> tuple[object, int]:
        """Allocate a dense array, whose axes may be permuted; return a handle and its pointer."""

    @abstractmethod
    def launch(self, kernel: Kernel, grid: int, block: tuple[int, int], params: bytes) -> None:
        """Queue `kernel`, whose one argument is a struct with the bytes `params`."""

    @abstractmethod
    def result(self, handle: object) -> object:
        """Return what `empty` allocated as the caller's kind of array."""


def host_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """Return a dense host array with the given strides, and its bytes in memory order."""
    memory = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return np.ndarray(shape, dtype, memory, 0, strides if memory.size else None), memory
