"""`opgen show`: the source that a call would compile, whole."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgen.codegen.formula import gradient_formula
from opgen.ir import dtypes
from opgen.ir.node import Node
from opgen.language.operation import Operation
from opgen.plan.terms import Buffer
from opgen.runtime import device_arrays, overlap
from opgen.runtime.function import Function, intercepted
from opgen.runtime.loaded import from_operation
from opgen.runtime.op import op_of
from opgen.runtime.views import Layout
from opgen.transforms.api import fuse
from opgen.transforms.trace import describe, is_array
from opgen.transforms.traced import Traced

TARGETS = ("cuda", "ptx", "cpu", "numpy", "grad")
_DEFAULT_ARCH = "sm_90"


class _Captured(Exception):
    """Carries a public call's Function and arguments out, instead of running it."""


def _bound(
    f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Function, Sequence[Any], str | None]:
    """The Function of a call, its arguments, and why `f` is traced on every call if it is."""
    if not op_of(f):
        traced = f if isinstance(f, Traced) else fuse(f)
        assert isinstance(traced, Traced)
        entry, given = traced.lookup(args, kwargs, watch=True)
        return entry.function, given, entry.fleeting

    def capture(function: Function, arguments: Sequence[Any], *_: Any, **__: Any) -> list[Any]:
        raise _Captured(function, arguments)

    with intercepted(capture):
        try:
            f(*args, **kwargs)
        except _Captured as captured:
            function, arguments = captured.args
    return function, arguments, None


def _strides(array: Any, shape: Sequence[int], dtype: str) -> tuple[int, ...]:
    size = dtypes.ITEM_BYTES[dtype]
    if callable(getattr(array, "stride", None)):
        return tuple(step * size for step in array.stride())
    dense = Layout.of(tuple(shape), dtypes.to_numpy(dtype)).strides
    return tuple(getattr(array, "strides", None) or dense)


def _is_misaligned(array: Any) -> bool:
    """False for what has no address, such as a fake tensor."""
    address = 0
    with contextlib.suppress(Exception):
        if isinstance(array, np.ndarray):
            address = array.ctypes.data
        elif hasattr(array, "data_ptr"):
            address = 0 if hasattr(array, "fake_mode") else array.data_ptr()
        elif view := device_arrays.read(array):
            address = view.pointer
    return address % Buffer.ALIGNMENT != 0


def _checked_arch(target: str, arch: object) -> str | None:
    """The architecture to compile for, which only the target "ptx" has."""
    if arch is None:
        return _DEFAULT_ARCH if target == "ptx" else None
    if target != "ptx":
        raise ValueError(f'show: only the target "ptx" has an arch, and the target is "{target}"')
    if not isinstance(arch, str) or not re.fullmatch(r"sm_[1-9][0-9]{1,2}[af]?", arch):
        raise ValueError(f"show: arch must be a name such as sm_80 or sm_90, not {arch!r}")
    return arch


def _takes_arch(f: Callable[..., Any]) -> bool:
    try:
        inspect.signature(f).bind_partial(arch=None)
    except (TypeError, ValueError):
        return False
    return True


def _kernels(
    function: Function,
    arguments: Sequence[Any],
    target: str,
    arch: str | None,
    op_text: str = "",
    out: Any = None,
    notes: Sequence[str] = (),
) -> str:
    """The launches and their source; given an `arch`, the PTX of that source."""
    target = "cuda" if arch else target
    signatures, strides = [], {}
    targets = overlap.unpack(function.name, out, len(function.graph.outputs))
    given = dict[Node | int, Any](enumerate(targets))
    for parameter, value in zip(function.parameters, arguments):
        if parameter.node.host or not is_array(value):
            (signature,), arrays, _ = function.bind([value], [parameter])
            value = arrays.get(parameter.node, value)
        if not parameter.node.host and is_array(value):
            signature = describe(value)
            strides[parameter.node] = _strides(value, *signature)
            given[parameter.node] = value
        signatures.append(signature)
    call, _ = function.prepare(signatures)
    misaligned = [name for name in given if target == "cuda" and _is_misaligned(given[name])]
    plan = call.plan(target, strides, [None] * len(targets), misaligned)
    launches = plan.launches
    lines = [f"// {function.name}: {len(launches)} launch{'es' * (len(launches) != 1)}"]
    if target == "cuda":
        lines.append(f"// traffic: {plan.traffic:.2f} x the minimum")
    for number, launch in enumerate(launches, 1):
        unit = (
            "block(s) of {} x {} threads".format(*launch.block) if target == "cuda" else "task(s)"
        )
        lines.append(f"//   {number}. {launch.variant.form}, {launch.tasks} {unit}")
    lines += [f"// {note}" for note in notes]
    variants = [launch.variant for launch in launches]
    text = function.code.sources(variants, target, op_text)
    if arch:
        from opgen.runtime.cuda.compilers import find_ptx_compiler

        text = find_ptx_compiler().ptx(text, arch)
    return "\n".join([*lines, "", text])


def show(f: Callable[..., Any], /, *args: Any, target: str = "cuda", **kwargs: Any) -> str:
    """The source that `f(*args, **kwargs)` runs on a target: "cuda", "ptx", "cpu" or "numpy".

    The first line gives the number of launches. For CUDA, the second gives the bytes of global
    memory that they move, over those of the arguments and results. If `f` is traced on every call,
    a later line says why. An op needs no arguments, and also has the target "grad": its gradient
    as a formula.

    "ptx" is what the CUDA compiler makes of "cuda" for `arch="sm_90"`, and needs no GPU. With any
    other target, a keyword `arch` is `f`'s own.
    """
    if target not in TARGETS:
        raise ValueError(f"show: target must be one of {', '.join(TARGETS)}, not {target!r}")
    passed_on = "arch" not in kwargs or (target != "ptx" and _takes_arch(f))
    arch = _checked_arch(target, None if passed_on else kwargs.pop("arch"))
    found = op_of(f)
    if target == "grad":
        if not found:
            raise ValueError('show: only an op has the target "grad"; use show(opgen.grad(f), ...)')
        return gradient_formula(found[0].operation)
    if found and not args and not kwargs:
        return show_operation(found[0].operation, target, arch)
    function, arguments, fleeting = _bound(f, args, kwargs)
    notes = [f"traced on every call: {fleeting}"] if fleeting else []
    if target == "numpy":
        return "".join([function.code.numpy_source(), *(f"# {note}\n" for note in notes)])
    out = kwargs.get("out") if found else None
    return _kernels(function, arguments, target, arch, out=out, notes=notes)


def show_operation(operation: Operation, target: str, arch: str | None = None) -> str:
    """An op's forward on contiguous float32 arrays. The gradient's functions come with it."""
    from opgen.codegen import python_module, render
    from opgen.tools.samples import example

    arch = _checked_arch(target, arch)
    if target == "grad":
        return gradient_formula(operation)
    programs = python_module.programs(operation)
    if target == "numpy":
        return python_module.module_source(operation, programs, "its opdef")
    function, arguments, _ = _bound(from_operation(operation), (), example(operation, 4096))
    op_text = render.op_source(list(programs.values()), "cuda" if arch else target, "its opdef")
    return _kernels(function, arguments, target, arch, op_text)
