"""The libraries that opgen is timed against: their arrays, and how each runs a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from opgen.ir import dtypes
from opgen.tools.bench.devices import Host, installed, to_tensor
from opgen.tools.bench.forms import Form, Function
from opgen.tools.bench.timing import Thunk

TITLES = {
    "numpy": "NumPy",
    "torch": "PyTorch eager",
    "compile": "torch.compile",
    "jax": "jax.jit",
    "onnxruntime": "ONNX Runtime",
}


class Peer:
    """NumPy, and what the others share with it."""

    name = library = "numpy"
    device = "cpu"
    helpers: tuple[str, ...] = ()  # the other modules that it needs
    general = True  # Otherwise it has only the forwards of its own forms.

    def __init__(self, device: Host) -> None:
        pass

    @property
    def version(self) -> str:
        return str(import_module(self.library).__version__)

    def forms(self) -> dict[str, Callable[..., Form | None]]:
        """The library's best form of each built-in op that has one."""
        return dict(import_module(f"opgen.tools.bench.forms.{self.library}_forms").FORMS)

    def start(self, dtype: str) -> None:
        """Begins a case. The calls of earlier ones are no longer used."""

    def put(self, array: Any) -> Any:
        return array

    def randomness(self) -> tuple[Any, ...]:
        """The further arguments of a forward that draws."""
        return ()

    def bind(self, function: Function, arguments: Sequence[Any]) -> Thunk:
        halves = [each.dtype for each in arguments if _is_half(each)]
        if not halves:
            return partial(function, *arguments)

        # NumPy converts to float32 and back at each step on half types, so do it only once.
        def widened() -> Any:
            found = function(*(a.astype(np.float32) if _is_half(a) else a for a in arguments))
            results = found if isinstance(found, tuple) else (found,)
            return tuple(
                a.astype(halves[0]) if a.dtype.kind == "f" and a.itemsize > 1 else a
                for a in results
            )

        return widened


def _is_half(array: Any) -> bool:
    return array.dtype.name in dtypes.HALVES


class Torch(Peer):
    name = library = "torch"

    def __init__(self, device: Host) -> None:
        import torch

        self.device = device.torch_device
        torch.set_num_threads(device.threads)

    def put(self, array: Any) -> Any:
        return to_tensor(array, self.device)

    def bind(self, function: Function, arguments: Sequence[Any]) -> Thunk:
        return partial(function, *arguments)


class Compile(Torch):
    name = "compile"

    def forms(self) -> dict[str, Callable[..., Form | None]]:
        from opgen.tools.bench.forms.torch_forms import COMPILED

        return super().forms() | COMPILED

    def start(self, dtype: str) -> None:
        import torch

        # Otherwise each call would test the guards of every earlier shape.
        torch.compiler.reset()

    def bind(self, function: Function, arguments: Sequence[Any]) -> Thunk:
        import torch

        return partial(torch.compile(function, fullgraph=True, dynamic=False), *arguments)


class Jax(Peer):
    name = library = "jax"

    def __init__(self, device: Host) -> None:
        self._jax: Any = import_module("jax")
        self._jax.config.update("jax_platforms", "cpu")
        # Every result is waited for, so handing the work to another thread only adds latency.
        self._jax.config.update("jax_cpu_enable_async_dispatch", False)

    def start(self, dtype: str) -> None:
        self._jax.config.update("jax_enable_x64", dtype == "float64")

    def put(self, array: Any) -> Any:
        return self._jax.device_put(array).block_until_ready()

    def randomness(self) -> tuple[Any, ...]:
        # A raw key is cheaper to pass than a typed one. Splitting it is left out of the time.
        return (self._jax.random.PRNGKey(0),)

    def bind(self, function: Function, arguments: Sequence[Any]) -> Thunk:
        call = partial(self._jax.jit(function), *arguments)

        def waited() -> Any:
            results = call()
            if type(results) is not tuple:
                return results.block_until_ready()
            for each in results:
                each.block_until_ready()
            return results

        return waited


class OnnxRuntime(Peer):
    """Each call has a session of its own, whose threads end with it."""

    name = library = "onnxruntime"
    helpers = ("onnx",)
    general = False

    def __init__(self, device: Host) -> None:
        self._threads = device.threads

    def bind(self, function: Function, arguments: Sequence[Any]) -> Thunk:
        from opgen.tools.bench.onnx_graphs import bind

        return bind(function(*arguments), self._threads)


_KINDS = {kind.name: kind for kind in (Peer, Torch, Compile, Jax, OnnxRuntime)}


def usable(device: Host) -> list[str]:
    needs = {name: (kind.library, *kind.helpers) for name, kind in _KINDS.items()}
    return [name for name in device.peers if all(map(installed, needs[name]))]


def load(names: Sequence[str] | None, device: Host) -> list[Peer]:
    """None stands for all that are installed. Any other that cannot run raises ValueError."""
    found = usable(device)
    for name in names or ():
        if name not in found:
            choices = ", ".join(found) or "none"
            raise ValueError(f"no peer `{name}` runs on {device.backend} here; there is: {choices}")
    return [_KINDS[name](device) for name in found if names is None or name in names]
