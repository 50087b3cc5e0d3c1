"""The way into the device layer. Importing it loads neither PyCUDA nor the driver."""

import functools
from collections.abc import Callable, Sequence

from opgen.bridges.device_arrays import View
from opgen.runtime.cuda.interface import Device, Kernel, Session

__all__ = ["Device", "Kernel", "Session", "View", "open_session", "probe"]


def open_session(backend: str, arrays: Sequence[object]) -> Session:
    """Return a session of "cuda" or "cuda-sim" for one call, given its inputs and `out=` arrays.

    The arrays decide the device, the stream, the allocator and the kind of the results.
    """
    return _session_type(backend)(arrays)


def probe(backend: str) -> str:
    """Describe what `backend` runs on, or raise BackendUnavailable with what to install."""
    if backend == "cuda":
        from opgen.runtime.cuda.gpu_device import describe_gpus

        return describe_gpus()
    _session_type(backend)
    from opgen.runtime.cuda.simulator import describe_simulator

    return describe_simulator()


@functools.cache
def _session_type(backend: str) -> Callable[[Sequence[object]], Session]:
    if backend == "cuda":
        from opgen.runtime.cuda.gpu_session import GpuSession

        return GpuSession
    if backend == "cuda-sim":
        from opgen.runtime.cuda.simulator import SimulatorSession

        return SimulatorSession
    raise ValueError(f"expected the back end 'cuda' or 'cuda-sim', got {backend!r}")
