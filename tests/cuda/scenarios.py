"""Tests that each run in a process of their own on the stand-in driver, and what they share."""

import contextlib
import ctypes
import os
import struct
import subprocess
import sys
import types

import numpy as np
import pytest
import standin

import opgen

X = np.arange(600, dtype=np.float32).reshape(20, 30)
NON_BLOCKING = 1
add = opgen.loads("name: add\ninputs: [a, b]\noutputs: [y]\nforward: y = a + b")
kept_until_exit = []

# What a machine may lack. Without Python's headers the executor runs through ctypes, and without
# a compiler Python stands in for it. Neither may find what it lacks in the tests' warm cache.
_COLD = "from opgen.runtime import shipped; shipped.borrow = lambda *_: None"
_MACHINES = {
    "whole": ("", {}),
    "no headers": (f"{_COLD}; loader._python_headers = lambda: None", {}),
    "no compiler": (_COLD, {"CXX": "/no/c++", "CC": "/no/cc"}),
    "no pycuda": ("sys.modules['pycuda'] = None", {}),
}
EVERY_PATH = ("whole", "no headers", "no compiler")


def on_standin(*machines):
    """Make a test of a scenario, whose process must exit without a word."""

    def decorate(scenario):
        @pytest.mark.parametrize("machine", machines or ["whole"])
        def test(machine):
            setup, settings = _MACHINES[machine]
            module = scenario.__module__
            script = (
                f"import sys; sys.path.append({str(standin.HERE)!r})\n"
                f"from opgen.runtime.native import loader\n{setup}\n"
                f"import {module}; {module}.{scenario.__name__}.scenario()"
            )
            done = subprocess.run(
                [sys.executable, "-W", "error::UserWarning", "-c", script],
                env=standin.environment() | settings,
                capture_output=True,
                text=True,
            )
            assert (done.returncode, done.stderr) == (0, ""), done.stderr

        test.scenario = scenario
        return test

    return decorate


def start():
    """Set PyCUDA up as its users do."""
    import pycuda.autoprimaryctx  # noqa: F401
    from pycuda import driver, gpuarray

    return driver, gpuarray


@contextlib.contextmanager
def driver_does(**expected):
    before = standin.counters()
    yield
    after = standin.counters()
    done = {name: after[name] - before[name] for name in expected}
    assert done == expected, done


@contextlib.contextmanager
def python_runs():
    """Collect opgen's own Python functions that run, as "file:function"."""
    seen, package = set(), os.path.dirname(opgen.__file__)

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(package):
            seen.add(f"{os.path.basename(code.co_filename)}:{code.co_name}")

    sys.setprofile(note)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def cuda(name, *arguments):
    """Call the driver, in the primary context of the first device."""
    from cuda.bindings import driver

    driver.cuInit(0)
    if not standin.library().standin_context_depth():
        driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    status, *results = getattr(driver, name)(*arguments)
    assert not status, f"{name}: {status!r}"
    return results[0] if results else None


class Interfaced:
    """An array that offers nothing but the array interface.

    With a stream, it holds its values only after that stream has run.
    """

    def __init__(self, values, stream=None):
        self.values = values = np.ascontiguousarray(values)
        self.pointer, self.stream = int(cuda("cuMemAlloc", values.nbytes)), stream
        cuda("cuMemcpyHtoDAsync", self.pointer, values.ctypes.data, values.nbytes, stream or 0)
        if stream is None:
            cuda("cuStreamSynchronize", 0)
        self.interface = {
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (self.pointer, False),
            "stream": stream,
            "version": 3,
        }

    @property
    def __cuda_array_interface__(self):
        return self.interface

    def changed(self, **changes):
        self.interface = self.interface | changes
        return self

    def now(self):
        """What its memory holds at this moment, without waiting for any stream."""
        data = ctypes.string_at(self.pointer, self.values.nbytes)
        return np.frombuffer(data, self.values.dtype).reshape(self.values.shape)


class Lent(Interfaced):
    """An array like JAX's, which a stream of its own is still filling. Only DLPack waits for it."""

    # Where a DLTensor has its data, device, rank, dtype, shape and strides.
    _TENSOR = struct.Struct("QiiiBBHQQ")

    def __init__(self, values, versioned=False, writable=False):
        super().__init__(values, side_stream())
        self.changed(stream=None, data=(self.pointer, not writable))
        self.versioned = versioned

    @property
    def __cuda_array_interface__(self):
        if self.values.dtype.name == "bfloat16":
            raise RuntimeError("__cuda_array_interface__ is not supported for bfloat16 buffers")
        return self.interface

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, **newer):
        if newer and not self.versioned:
            raise TypeError("unexpected keyword argument")
        event = cuda("cuEventCreate", 0)
        cuda("cuEventRecord", event, self.stream)
        cuda("cuStreamWaitEvent", stream, event, 0)
        dtype = self.values.dtype
        code = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}.get(dtype.name)
        interface = self.interface | {"typestr": f"<u{dtype.itemsize}" if code else dtype.str}
        read_only = self.versioned and interface["data"][1]  # An old capsule cannot say so.
        interface["data"] = self.pointer, read_only
        host = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self))
        capsule = host.__dlpack__(**newer)
        tensor = self._tensor_in(capsule)
        ctypes.c_int.from_address(tensor + 8).value = 2
        if code:
            ctypes.c_uint8.from_address(tensor + 20).value = code
        return capsule

    @staticmethod
    def _tensor_in(capsule):
        versioned = "versioned" in repr(capsule)
        address_in = ctypes.pythonapi["PyCapsule_GetPointer"]
        address_in.restype, address_in.argtypes = (
            ctypes.c_void_p,
            [ctypes.py_object, ctypes.c_char_p],
        )
        return address_in(capsule, b"dltensor" + b"_versioned" * versioned) + 32 * versioned

    @classmethod
    def describe(cls, capsule):
        """A capsule's address, kind of device, device, shape, strides and dtype."""
        fields = cls._TENSOR.unpack(ctypes.string_at(cls._tensor_in(capsule), cls._TENSOR.size))
        *place, rank, code, bits, lanes, shape, strides = fields
        axes = (tuple((ctypes.c_int64 * rank).from_address(each)) for each in (shape, strides))
        return (*place, *axes, (code, bits, lanes))


def side_stream():
    return int(cuda("cuStreamCreate", NON_BLOCKING))


@contextlib.contextmanager
def captured(stream):
    """Capture the stream's work. What this gives replays it."""
    from cuda.bindings.driver import CUstreamCaptureMode

    graphs = []
    cuda("cuStreamBeginCapture", stream, CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        yield lambda: cuda("cuGraphLaunch", cuda("cuGraphInstantiate", graphs[0], 0), stream)
    finally:
        graphs.append(cuda("cuStreamEndCapture", stream))
