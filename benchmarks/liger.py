"""Liger's Triton kernels, compiled for an H100 without one.

Liger's own launch code runs on CPU tensors that nothing reads. Each launch is caught, and Triton's
own binder specialises it, so block sizes, warps and alignment are what a GPU would be given.
"""

from __future__ import annotations

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import sass

# Not among the environment's packages: PyTorch imports Triton wherever it finds it.
FOLDER = Path(sys.prefix, "liger")
OPS = ("rms_norm", "softmax", "layer_norm", "cross_entropy")
PROCESSORS = 132


class Launch(NamedTuple):
    kernel: sass.Kernel
    threads: int
    trips: float  # around each loop, as a mean over the blocks

    @property
    def instructions(self) -> float:
        outside, once = (self.kernel.counts(trips).instructions for trips in (0, 1))
        return self.threads * (outside + self.trips * (once - outside))


def find() -> bool:
    """Puts FOLDER on the path, and says whether all that is needed is there."""
    if str(FOLDER) not in sys.path:
        sys.path.insert(0, str(FOLDER))
    return all(importlib.util.find_spec(name) for name in ("torch", "triton", "liger_kernel"))


def _compiled(function: Any, blocks: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile, make_backend
    from triton.runtime.jit import create_function_from_signature

    values = dict(zip(function.arg_names, args)) | kwargs
    trips: float = math.ceil(values["n_cols"] / values["BLOCK_SIZE"])
    if "rows_per_program" in values:  # a block for each processor, of which Liger gives a CPU one
        blocks, trips = PROCESSORS, values["n_rows"] / PROCESSORS
        values["rows_per_program"] = math.ceil(trips)

    values["enable_fp_fusion"] = True  # this Triton's default, which it warns will change
    target = GPUTarget("cuda", int(sass.ARCH.removeprefix("sm_")), 32)
    backend = make_backend(target)
    bind = create_function_from_signature(function.signature, function.params, backend)
    options, *specialised = function._pack_args(backend, values, *bind(**values))
    binary = compile(ASTSource(function, *specialised), target=target, options=vars(options))
    (kernel,) = sass.read_cubin(binary.asm["cubin"]).values()

    team = 32 * options.num_warps
    share = 2 * values["BLOCK_SIZE"] // team  # the bytes of a half type that a trip gives a thread
    arrays = 2 if "rows_per_program" in values else 1
    if any(sass.count(loop.code).loaded // share != arrays for loop in kernel.path.loops):
        raise sass.Unreadable(f"{kernel.name}: a loop does not load what one trip should")
    return Launch(kernel, blocks * team, trips)


def _call(op: str, backward: bool, rows: int, columns: int, dtype: str) -> Callable[[], Any]:
    """What is left to run, once the forward that a backward needs has been run."""
    import torch

    ops = importlib.import_module("liger_kernel.ops")

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), requires_grad=backward)

    x, weight, bias = empty(rows, columns), empty(columns), empty(columns)
    if op == "cross_entropy":  # its forward writes the gradient too, if x requires one
        target = torch.zeros(rows, dtype=torch.int64)
        return lambda: ops.LigerCrossEntropyFunction.apply(x, target, None)
    function, inputs, attributes = {
        "rms_norm": (ops.LigerRMSNormFunction, [x, weight], [1e-6]),
        "softmax": (ops.LigerSoftmaxFunction, [x], []),
        "layer_norm": (ops.LigerLayerNormFunction, [x, weight, bias], [1e-5]),
    }[op]
    if not backward:
        return lambda: function.apply(*inputs, *attributes)
    y = function.apply(*inputs, *attributes)
    return lambda: torch.autograd.grad(y, inputs, torch.empty_like(y))


def launches(op: str, backward: bool, rows: int, columns: int, dtype: str) -> list[Launch]:
    """Those of Triton kernels, with Liger's default options."""
    from triton.runtime.jit import JITFunction

    caught = []

    def catch(function: Any, *args: Any, grid: tuple[int], warmup: bool, **kwargs: Any) -> None:
        caught.append((function, grid[0], args, kwargs))

    with mock.patch.object(JITFunction, "run", catch):
        call = _call(op, backward, rows, columns, dtype)
        caught.clear()
        call()
    if not caught:
        raise sass.Unreadable(f"Liger's {op} launched no Triton kernel")
    return [_compiled(*each) for each in caught]
