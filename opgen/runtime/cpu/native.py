"""Running compiled kernels: launches, their buffers, and the fast path for repeated calls."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from opgen.runtime import seeds
from opgen.runtime.cpu import loader
from opgen.runtime.cpu.loader import prepare as prepare

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Below this, a serial call is over too soon to be worth the wait to get the GIL back.
_MANY_TASKS = 16
# Words and slots live on the C stack, and NumPy allows no more axes.
_MAX_WORDS = 16384
_MAX_AXES = 64

# While anything is in here, as during a trace, dispatchers pass every call to their fallback.
suspensions: list[object] = []


class Launch(NamedTuple):
    """One run of a kernel over tasks [0, tasks), which may be split between threads anyhow."""

    function: int
    """The address of `void (const int64_t* words, int64_t begin, int64_t end, char* scratch)`."""
    words: tuple[int, ...]
    patches: tuple[tuple[int, int], ...]
    """Pairs (word, slot): each call adds the slot to its own copy of the word."""
    tasks: int
    parallel: bool
    """Whether the work is worth waking the pool."""
    scratch: int
    """Bytes of uninitialised, 64-byte aligned memory that each thread needs."""


class Allocation(NamedTuple):
    """An array to allocate. The strides are in bytes, and dense in some order of the axes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]


class Runner(Protocol):
    """Runs a fixed list of launches on new buffers."""

    def __call__(
        self, arrays: Sequence[NDArray[Any] | None], values: Sequence[int]
    ) -> list[NDArray[Any] | None]:
        """Allocate each missing array that has an Allocation, run, and return all the buffers.

        The slots are the buffers' addresses (0 for None), then `values` modulo 2**64.
        """


class Dispatcher(Protocol):
    """Answers calls like those it remembers in C, and passes the rest to its fallback."""

    def __call__(self, *args: object) -> Any:
        """Take an op's arguments followed by `out`, `backend` and `seed`."""

    def remember(
        self,
        args: tuple[object, ...],
        runner: Runner,
        sources: Sequence[int],
        values: Sequence[int],
        seeds: Sequence[int],
        fresh_seeds: bool,
        results: int | tuple[int, ...],
    ) -> None:
        """Answer with `runner` the calls that differ from `args` only in array data and seed.

        `sources` gives each buffer's position in `args`, or -1; the entries of `out` count on from
        its position. `seeds` lists the positions in `values` that take the call's seed, or one
        each of its `Seeds`; if it has none they are drawn, given `fresh_seeds`.
        `results` names the buffer or buffers to return, with -1 for None. Nothing is remembered
        if `args` has no key (see key.c), or if a source is a scalar or a list.
        """


def make_runner(buffers: Sequence[Allocation | None], launches: Sequence[Launch]) -> Runner:
    """Return a runner for `launches`, waiting for the runtime to compile if need be."""
    descriptions = tuple(_describe(buffer) if buffer else None for buffer in buffers)
    program = b"".join(map(_encode, launches))
    slots = [slot + 1 for launch in launches for _, slot in launch.patches]
    slot_count = max([len(buffers), *slots])
    if slot_count > _MAX_WORDS:
        raise ValueError(f"a call may have at most {_MAX_WORDS} buffers and values")
    value_count = slot_count - len(buffers)

    runtime = loader.load()
    if isinstance(runtime, ctypes.CDLL):
        return _CtypesRunner(runtime, tuple(buffers), program, value_count)
    releases_gil = any(launch.parallel or launch.tasks >= _MANY_TASKS for launch in launches)
    return cast(Runner, runtime.Runner(descriptions, program, value_count, releases_gil))


def make_dispatcher(fallback: Callable[..., object]) -> Dispatcher | None:
    """Return an empty dispatcher, or None without the extension. This loads the runtime."""
    runtime = loader.load()
    if isinstance(runtime, ctypes.CDLL):
        return None
    return cast(Dispatcher, runtime.Dispatcher(fallback, seeds.states, seeds.Seeds, suspensions))


def release_memory() -> None:
    """Give the freed outputs that are kept for reuse back to the system."""
    if extension := loader.loaded_extension():
        extension.release_memory()


def pooled_bytes() -> int:
    """Return the size of the freed outputs that are kept for reuse."""
    extension = loader.loaded_extension()
    return int(extension.pooled_bytes()) if extension else 0


def _describe(allocation: Allocation) -> tuple[object, ...]:
    """Check that the strides stay within the bytes that NumPy allocates for the shape."""
    shape, dtype, strides = allocation.shape, np.dtype(allocation.dtype), allocation.strides
    if len(shape) != len(strides) or len(shape) > _MAX_AXES or min(shape, default=0) < 0:
        raise ValueError(f"{allocation} describes no array")
    size = math.prod(shape) * dtype.itemsize
    dense_stride = dtype.itemsize
    for stride, length in sorted(zip(strides, shape)):
        if size and length > 1 and stride != dense_stride:
            raise ValueError(f"{allocation} is not dense")
        dense_stride *= length
    return shape, dtype, strides, size


def _encode(launch: Launch) -> bytes:
    """Lay a launch out as `Launch` in program.c."""
    words, patches = launch.words, launch.patches
    if not launch.function or launch.tasks < 0 or launch.scratch < 0 or len(words) > _MAX_WORDS:
        raise ValueError(f"{launch} cannot run")
    if not all(0 <= word < len(words) and slot >= 0 for word, slot in patches):
        raise ValueError(f"{launch} has a patch that is out of range")
    heading = launch.function, launch.tasks, bool(launch.parallel), launch.scratch
    pairs = [index for patch in patches for index in patch]
    return _pack([*heading, len(words), len(patches), *words, *pairs])


def _pack(numbers: Iterable[int]) -> bytes:
    words = [operator.index(number) % 2**64 for number in numbers]
    return struct.pack(f"{len(words)}Q", *words)


class _CtypesRunner:
    """Stands in for the extension's Runner, with NumPy's own allocator."""

    def __init__(
        self,
        library: ctypes.CDLL,
        buffers: tuple[Allocation | None, ...],
        program: bytes,
        value_count: int,
    ) -> None:
        self._run = library.opgen_run
        self._buffers = buffers
        self._program = program
        self._value_count = value_count

    def __call__(
        self, arrays: Sequence[NDArray[Any] | None], values: Sequence[int]
    ) -> list[NDArray[Any] | None]:
        if len(arrays) != len(self._buffers) or len(values) < self._value_count:
            raise ValueError(
                f"expected {len(self._buffers)} buffers and at least {self._value_count} values"
            )
        filled = list(arrays)
        for index, (array, buffer) in enumerate(zip(arrays, self._buffers)):
            if array is None and buffer is not None:
                # This is np.empty, with the strides given.
                filled[index] = np.ndarray(buffer.shape, buffer.dtype, strides=buffer.strides)
            elif array is not None and not isinstance(array, np.ndarray):
                raise TypeError("a buffer must be a NumPy array or None")
        addresses = [0 if array is None else array.ctypes.data for array in filled]
        if self._run(self._program, len(self._program), _pack([*addresses, *values])):
            raise MemoryError
        return filled
