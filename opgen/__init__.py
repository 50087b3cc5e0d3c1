"""Write an op once, as a formula; get CUDA, SIMD C++ and NumPy kernels, with gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# The first guards every later import. The second registers each bridge by name, and imports none.
from opgen import forks, bridges  # noqa: F401  # isort: skip

if TYPE_CHECKING:
    from opgen import ops
    from opgen.bridges.torch_library import to_torch
    from opgen.errors import BackendUnavailable, TraceWarning
    from opgen.language.source import OpdefError
    from opgen.runtime.backends import release_memory
    from opgen.runtime.loaded import load, loads
    from opgen.runtime.native.threads import set_num_threads
    from opgen.runtime.seeds import manual_seed
    from opgen.tools.check import check
    from opgen.tools.show import show
    from opgen.transforms.api import fuse, grad, jvp, vjp, vmap

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailable",
    "OpdefError",
    "TraceWarning",
    "check",
    "fuse",
    "grad",
    "jvp",
    "load",
    "loads",
    "manual_seed",
    "ops",
    "release_memory",
    "set_num_threads",
    "show",
    "to_torch",
    "vjp",
    "vmap",
]

# Each name is imported when it is first used, so that calling an op loads little.
_HOMES = {
    "BackendUnavailable": "errors",
    "OpdefError": "language.source",
    "TraceWarning": "errors",
    "check": "tools.check",
    "load": "runtime.loaded",
    "loads": "runtime.loaded",
    "manual_seed": "runtime.seeds",
    "release_memory": "runtime.backends",
    "set_num_threads": "runtime.native.threads",
    "show": "tools.show",
    "to_torch": "bridges.torch_library",
} | dict.fromkeys(("fuse", "grad", "jvp", "vjp", "vmap"), "transforms.api")


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("opgen.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'opgen' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"opgen.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
