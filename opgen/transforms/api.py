"""The five transforms. They compose in any order, and all run as fused kernels."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from opgen.bridges.pytorch import private
from opgen.runtime.function import tracing
from opgen.transforms import rules, trees
from opgen.transforms.pullback import Pull, holding_arrays, run_for_vjp
from opgen.transforms.recent import Recent
from opgen.transforms.trace import Trace
from opgen.transforms.traced import Traced, is_frozen

_recent = Recent(64)


def _traced(
    f: Callable[..., Any],
    rule: Callable[..., Any],
    *options: Any,
    backend: str | None,
    frozen: bool,
) -> Traced:
    private.break_graph(f"call opgen.{rule.__name__} outside the compiled function")
    return Traced(f, functools.partial(rule, f, *options), rule.__name__, backend, frozen)


def _names_frozen(f: Callable[..., Any]) -> bool:
    """Whether a keyword `frozen` may be meant for `f`."""
    try:
        inspect.signature(f).bind_partial(frozen=None)
    except (TypeError, ValueError):
        return False
    return True


def _reused(
    f: Callable[..., Any], rule: Callable[..., Any], backend: str | None, frozen: bool
) -> Traced:
    """`vjp` and `jvp` take the function anew on each call, and should not trace it anew."""
    owner, method = (f.__self__, f.__func__) if isinstance(f, MethodType) else (f, None)
    frozen = frozen or is_frozen(f)
    traces = _recent.traces(owner, (method, rule), backend, frozen)
    return Traced(f, functools.partial(rule, f), rule.__name__, backend, frozen, traces)


def fuse(
    f: Callable[..., Any], *, backend: str | None = None, frozen: bool = False
) -> Callable[..., Any]:
    """Graph mode: traces `f` and runs it as fused kernels, without rounding between ops.

    Arrays and floats among the arguments stay run-time values. Anything else is part of the trace.
    With `frozen`, what `f` closes over is read only while it is traced, arrays' contents aside, and
    no change to it leads to a new trace. The other transforms take `frozen` too.
    """
    return _traced(f, rules.fuse, backend=backend, frozen=frozen)


def grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    backend: str | None = None,
    frozen: bool = False,
) -> Callable[..., Any]:
    """The gradient of the sum of `f`'s float outputs, for one argument or a tuple of them."""
    try:
        chosen = (
            tuple(map(operator.index, argnums))
            if isinstance(argnums, Sequence)
            else operator.index(argnums)
        )
    except TypeError:
        raise TypeError(
            f"grad: argnums must be an int or a sequence of ints, not {argnums!r}"
        ) from None
    return _traced(f, rules.grad, chosen, backend=backend, frozen=frozen)


def vmap(
    f: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    randomness: str = "different",
    *,
    backend: str | None = None,
    frozen: bool = False,
) -> Callable[..., Any]:
    """Maps `f` over an axis of its positional arguments, with no loop in Python.

    None in `in_axes` leaves an argument unmapped. Arrays given by keyword are mapped over their
    first axis. With `randomness` "same", all samples share their draws.
    """
    if randomness not in ("different", "same"):
        raise ValueError(f'vmap: randomness must be "different" or "same", not {randomness!r}')

    def checked(axes: Any) -> Any:
        if isinstance(axes, dict):
            return {key: checked(each) for key, each in axes.items()}
        if isinstance(axes, tuple | list):
            return tuple(map(checked, axes))
        if axes is not None and not hasattr(axes, "__index__"):
            raise TypeError(f"vmap: an axis must be an int or None, not {axes!r}")
        return None if axes is None else operator.index(axes)

    mapping = rules.Mapping(checked(in_axes), checked(out_axes), randomness == "same")
    return _traced(f, rules.vmap, mapping, backend=backend, frozen=frozen)


def jvp(
    f: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    backend: str | None = None,
    frozen: bool = False,
) -> tuple[Any, Any]:
    """`f(*primals)` and its derivative along `tangents`. None holds a primal fixed."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            "jvp: primals and tangents must be tuples, with one entry for each argument"
        )
    private.break_graph("opgen.jvp cannot be compiled; use torch.func.jvp")
    outputs, pushed = _reused(f, rules.jvp, backend, frozen)(tuple(primals), tuple(tangents))
    return outputs, pushed


def vjp(
    f: Callable[..., Any], /, *args: Any, backend: str | None = None, **kwargs: Any
) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """`f(*args, **kwargs)` and its pullback, which repeats the draws that this call made.

    The pullback takes cotangents in the outputs' structure, and returns one gradient for each
    positional argument that is or holds an array: None for an array of ints or bools.

    The keyword `frozen` is as for `fuse`, unless `f` takes it.
    """
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
        private.break_graph("opgen.vjp cannot be compiled; use torch.func.vjp")
        # This keeps Dynamo from tracing opgen's own code.
        outputs, back = torch.compiler.disable(vjp)(f, *args, backend=backend, **kwargs)
        return outputs, torch.compiler.disable(back)
    frozen = "frozen" in kwargs and not _names_frozen(f) and kwargs.pop("frozen")
    if isinstance(trace := tracing.get(), Trace):
        outputs, results, pull = _vjp_in_trace(trace, f, args, kwargs, backend)
    else:
        traced = _reused(f, rules.fuse, backend, frozen)
        outputs, results, pull = run_for_vjp(traced, args, kwargs, backend)

    def pullback(*cotangents: Any) -> tuple[Any, ...]:
        given = cotangents[0] if len(cotangents) == 1 else cotangents
        if results.kind is not None and not isinstance(given, tuple | list | dict):
            raise ValueError(
                "vjp: the pullback takes one cotangent for each output, in their structure"
            )
        return tuple(pull(results.spread(given, "vjp: the cotangent")))

    return outputs, pullback


def _vjp_in_trace(
    trace: Trace,
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    backend: str | None,
) -> tuple[Any, trees.Structure, Pull]:
    arrays = list(map(rules.is_traced_array, trees.flatten(args)[0]))
    trace.use_backend(backend)
    linearised, holding = rules.Linearisation(trace, f, args, kwargs, arrays), holding_arrays(args)

    def pull(cotangents: Sequence[Any]) -> Sequence[Any]:
        return list(itertools.compress(linearised.pull(cotangents), holding))

    return linearised.outputs(), linearised.results, pull
