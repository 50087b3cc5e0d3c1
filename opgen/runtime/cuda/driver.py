"""The calls into the CUDA driver that PyCUDA lacks.

PyCUDA accepts no stream of another library, has no stream-ordered allocator, and cannot free
memory from a thread other than its context's. Handles are plain ints here.
"""

import ctypes
import threading
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from opgen.errors import BackendUnavailable

_OUT_OF_MEMORY = 2
_EVENT_DISABLE_TIMING = 2
_MEMORY_POOLS_SUPPORTED = 115
_CONTEXT_TYPE_AND_ORDINAL = (c_int * 3)(1, 2, 9)  # CUpointer_attribute
_BOOST_PYTHON_HOLDER_FIELD = 5  # after the object header, `dict` and `weakrefs`, in words


class _PointerAnswers(threading.local):
    """A thread's room for three attributes. The 4-byte ones fill the low halves of their words."""

    def __init__(self) -> None:
        self.words = (c_size_t * 3)()
        first = ctypes.addressof(self.words)
        self.places = (c_size_t * 3)(first, first + 8, first + 16)


class Driver:
    """libcuda.so.1, which PyCUDA has loaded and initialised."""

    def __init__(self) -> None:
        library = ctypes.CDLL("libcuda.so.1")
        # These return at once, so releasing the GIL would only invite a thread switch.
        quick = ctypes.PyDLL("libcuda.so.1")

        def bind(source: ctypes.CDLL, name: str, *argtypes: Any) -> Any:
            try:
                function = source[name]
            except AttributeError:
                raise BackendUnavailable(
                    f"The NVIDIA driver has no {name}. Install one for CUDA 11.2 or later."
                ) from None
            function.argtypes = argtypes
            return function

        handle, out = c_void_p, POINTER(c_void_p)
        self._error_string = bind(quick, "cuGetErrorString", c_int, POINTER(c_char_p))
        self._push = bind(quick, "cuCtxPushCurrent_v2", handle)
        self._pop = bind(quick, "cuCtxPopCurrent_v2", out)
        self._set_current = bind(quick, "cuCtxSetCurrent", handle)
        self._get_device = bind(quick, "cuCtxGetDevice", POINTER(c_int))
        self._attribute = bind(quick, "cuDeviceGetAttribute", POINTER(c_int), c_int, c_int)
        self._locate = bind(quick, "cuPointerGetAttributes", c_uint, c_void_p, c_void_p, handle)
        self._is_capturing = bind(quick, "cuStreamIsCapturing", handle, POINTER(c_int))
        self._create_event = bind(library, "cuEventCreate", out, c_uint)
        self._record = bind(library, "cuEventRecord", handle, handle)
        self._wait = bind(library, "cuStreamWaitEvent", handle, handle, c_uint)
        self._destroy_event = bind(library, "cuEventDestroy_v2", handle)
        self._allocate = bind(library, "cuMemAlloc_v2", out, c_size_t)
        self._free = bind(library, "cuMemFree_v2", handle)
        self._allocate_async = bind(library, "cuMemAllocAsync", out, c_size_t, handle)
        self._free_async = bind(library, "cuMemFreeAsync", handle, handle)
        self._memset = {
            size: bind(library, f"cuMemsetD{8 * size}Async", handle, c_uint, c_size_t, handle)
            for size in (1, 2, 4)
        }
        self._launch = bind(
            library, "cuLaunchKernel", handle, *[c_uint] * 7, handle, POINTER(c_char_p), c_void_p
        )
        self._popped = byref(c_void_p())  # never read
        self._located = _PointerAnswers()

    def _check(self, status: int, action: str) -> None:
        if status:
            text = c_char_p()
            self._error_string(status, byref(text))
            message = f"CUDA could not {action}: {(text.value or b'').decode()} (error {status})"
            raise MemoryError(message) if status == _OUT_OF_MEMORY else RuntimeError(message)

    def push(self, context: int) -> None:
        if status := self._push(context):
            self._check(status, "make a context current")

    def pop(self) -> None:
        if status := self._pop(self._popped):
            self._check(status, "leave its context")

    def set_current(self, context: int) -> None:
        """Replace the top of this thread's stack of contexts."""
        self._check(self._set_current(context), "make a context current")

    def current_ordinal(self) -> int:
        """Return the device that this thread is using, or 0 if it uses none."""
        ordinal = c_int()
        return 0 if self._get_device(byref(ordinal)) else ordinal.value

    def has_memory_pools(self, ordinal: int) -> bool:
        answer = c_int()
        status = self._attribute(byref(answer), _MEMORY_POOLS_SUPPORTED, ordinal)
        return status == 0 and answer.value != 0

    def locate(self, pointer: int) -> tuple[int, int]:
        """Return the device of `pointer`, and its context, which is 0 for pooled memory."""
        words, places = self._located.words, self._located.places
        if status := self._locate(3, _CONTEXT_TYPE_AND_ORDINAL, places, pointer):
            self._check(status, "find an array's device")
        if not words[1]:
            raise ValueError(f"the device array's address {pointer:#x} is not memory known to CUDA")
        return words[2], words[0]

    def is_capturing(self, stream: int) -> bool:
        state = c_int()
        self._check(self._is_capturing(stream, byref(state)), "query a stream")
        return state.value != 0

    def order(self, first: int, then: int) -> None:
        """Make later work on the stream `then` wait for what `first` holds now."""
        event = c_void_p()
        self._check(self._create_event(byref(event), _EVENT_DISABLE_TIMING), "create an event")
        status = self._record(event, first) or self._wait(then, event, 0)
        self._destroy_event(event)  # The driver keeps it until the wait is over.
        self._check(status, "order two streams")

    def allocate(self, size: int, stream: int | None) -> int:
        """Allocate in the order of `stream`, or at once if it is None."""
        pointer = c_void_p()
        if stream is None:
            status = self._allocate(byref(pointer), size)
        else:
            status = self._allocate_async(byref(pointer), size, stream)
        if status:
            self._check(status, f"allocate {size} bytes")
        return pointer.value or 0

    def free(self, context: int, pointer: int, stream: int | None) -> None:
        """Undo `allocate`, from any thread. It fails only when the context is lost, silently."""
        if self._push(context) == 0:
            if stream is None:
                self._free(pointer)
            else:
                self._free_async(pointer, stream)
            self._pop(self._popped)

    def write_scalar(self, pointer: int, data: bytes, stream: int) -> None:
        """Store a few bytes in stream order. A copy from pageable memory may block the host."""
        size = min(len(data), 4)
        for offset in range(0, len(data), size):
            word = int.from_bytes(data[offset : offset + size], "little")
            self._check(self._memset[size](pointer + offset, word, 1, stream), "store a scalar")

    def launch(
        self, function: int, grid: int, block: tuple[int, int], params: bytes, stream: int
    ) -> None:
        # ctypes passes the c_char_p by reference: an array of one pointer to an argument.
        if status := self._launch(
            function, grid, 1, 1, *block, 1, 0, stream, c_char_p(params), None
        ):
            self._check(status, "launch a kernel")


def function_handle(function: object, name: str) -> int:
    """Return the CUfunction inside PyCUDA's `Function`, which has no attribute for it.

    Boost.Python keeps the C++ object within the Python one, behind a two-word holder. Its members
    are the handle and the function's name. The name's length is checked, so that another layout
    is refused instead of misread.
    """
    holder = (c_size_t * 8).from_address(id(function))[_BOOST_PYTHON_HOLDER_FIELD]
    if 0 < holder - id(function) <= 64:
        _, _, handle, _, name_length = (c_size_t * 5).from_address(holder)
        if name_length == len(name.encode()):
            return int(handle)
    raise BackendUnavailable(
        "This build of PyCUDA can launch on the default stream only. "
        "Install pycuda 2026.1, built with g++, to use other streams."
    )
