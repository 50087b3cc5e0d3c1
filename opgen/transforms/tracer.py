"""The value that stands for an array, or for a float argument, while a function is traced."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from opgen import registry
from opgen.ir import build, dtypes, meta
from opgen.ir.node import Kind, Node
from opgen.language.functions import NUMPY_FUNCTIONS
from opgen.runtime.function import Function, tracing
from opgen.transforms.diagnostics import TraceError, refuse, refuse_leak
from opgen.transforms.numpy_types import NumpyTypes
from opgen.transforms.operands import is_huge

_KEYWORDS = {"a_min": "min", "a_max": "max"}


def intercept(
    function: Function, arguments: Sequence[Any], out: Any, backend: Any, seed: Any
) -> NoReturn:
    """Reached only when a tracer meets an op with no trace under way."""
    refuse_leak()


registry.interceptors.insert(0, registry.Handler(__name__, "Tracer", __name__, "intercept"))


class Recorder(Protocol):
    """What a tracer asks of the trace that it belongs to."""

    known: dict[Node, Any]
    made_scalars: bool
    types: NumpyTypes

    def lift(self, value: Any) -> Node: ...

    def wrap(self, node: Node) -> Tracer: ...

    def example(self, node: Node) -> Any: ...

    def concretise(self, node: Node) -> Any: ...


class Level:
    """The extent of one transform's call of its function. Its tracers die with it."""

    def __init__(self, trace: Recorder) -> None:
        self.trace, self.closed = trace, False


class Tracer:
    __slots__ = ("level", "node")
    __array_priority__ = 1000.0

    def __init__(self, node: Node, level: Level) -> None:
        self.node, self.level = node, level

    @property
    def trace(self) -> Recorder:
        running: object = tracing.get()
        if self.level.closed or running is not self.level.trace:
            refuse_leak()
        return self.level.trace

    def _call(self, name: str, *args: Any, **keywords: Any) -> Any:
        """What `np.name(*args)` means in a formula."""
        trace, function = self.trace, NUMPY_FUNCTIONS.get(name)
        if function is None:
            refuse(
                f"np.{name} cannot be traced",
                "use ops, operators and the functions of the opdef language, or call it outside",
            )

        def lift(value: Any) -> Any:
            if isinstance(value, Node) or is_huge(value):
                return value
            if isinstance(value, tuple) or (name.startswith("concat") and isinstance(value, list)):
                return tuple(map(trace.lift, value))
            return trace.lift(value)

        if "axis" in keywords:
            keywords["axis"] = self._axis(keywords["axis"])
        if name in ("sum", "mean", "max", "min", "amax", "amin", "expand_dims") and len(args) > 1:
            args = (args[0], self._axis(args[1]), *args[2:])
        if name == "split" and len(args) > 1 and isinstance(args[1], int | np.integer | Tracer):
            args = (args[0], meta.const(int(args[1])), *map(self._axis, args[2:]))
        if keywords.get("dtype") is not None:
            refuse(f"np.{name} takes no dtype while it is traced", "use .astype")
        keywords = {k: v for k, v in keywords.items() if v is not None or k not in ("out", "dtype")}
        try:
            if function.arity is not None and (keywords or len(args) != function.arity):
                raise TypeError(f"it takes {function.arity} argument(s) here, by position")
            named = {_KEYWORDS.get(key, key): lift(value) for key, value in keywords.items()}
            result = trace.types.call(name, list(map(lift, args)), named)
        except TraceError:
            raise
        except TypeError as problem:
            refuse(f"np.{name} cannot be traced like this", _without_caller(problem))
        return list(map(trace.wrap, result)) if isinstance(result, tuple) else trace.wrap(result)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            refuse(
                "a traced value cannot be written into an array", "write `a = a + b`, not `a += b`"
            )
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._call({"expit": "sigmoid"}.get(name, name), *args, **keywords)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, keywords: Any
    ) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if not args and "a" in keywords:
            keywords = dict(keywords)
            args = (keywords.pop("a"),)
        if name in ("ndim", "shape") or (name == "size" and len(args) + len(keywords) == 1):
            return getattr(self, name)
        if name == "transpose":
            return self.transpose(*args[1:], *keywords.values())
        if name in ("var", "std", "squeeze", "swapaxes", "astype", "copy"):
            method = getattr(args[0], name)
            try:
                inspect.signature(method).bind(*args[1:], **keywords)
            except TypeError as problem:
                refuse(f"np.{name} cannot be traced like this", str(problem))
            return method(*args[1:], **keywords)
        if name == "moveaxis":
            return self._moved(*args[1:], **keywords)
        if name in ("zeros_like", "ones_like"):
            if len(args) + len(keywords) > 1:
                refuse(f"np.{name} takes one argument while it is traced", "use .astype")
            value = build.convert(meta.const(int(name == "ones_like")), self.node.kind)
            return self.trace.wrap(
                build.typed(build.broadcast(value, self.node.shape), self.node.dtype)
            )
        return self._call(name, *args, **keywords)

    def _axis(self, value: Any) -> Any:
        """An axis argument in Python's ints and tuples."""
        if isinstance(value, Tracer) and not value.node.host:
            value = value._concrete("an axis", "pass it as an int")
        if isinstance(value, list | tuple):
            return tuple(map(self._axis, value))
        self.trace.made_scalars |= isinstance(value, np.integer)
        return int(value) if isinstance(value, np.integer) else value

    def _operator(self, name: str, *others: Any) -> Any:
        return self._call(name, self, *others)

    def _reflected(self, name: str, other: Any) -> Any:
        return self._call(name, other, self)

    def _method(self, name: str, *args: Any, **keywords: Any) -> Any:
        return self._call(name, self, *args, **keywords)

    sum, mean = partialmethod(_method, "sum"), partialmethod(_method, "mean")
    max, min = partialmethod(_method, "max"), partialmethod(_method, "min")
    clip = partialmethod(_method, "clip")

    def var(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        squares = (self - self._method("mean", axis, keepdims=True)) ** 2
        count = self._call("size", self, axis=axis)
        return squares.sum(axis, keepdims=keepdims) / np.maximum(count - ddof, 0)

    def std(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        return np.sqrt(self.var(axis, ddof=ddof, keepdims=keepdims))

    def astype(self, dtype: Any, copy: bool = True) -> Tracer:
        name = dtypes.name_of(np.dtype(dtype))
        if name is None:
            refuse(f"{np.dtype(dtype)} is no type that kernels hold", "use a real type")
        return self.trace.wrap(self.trace.types.astype(self.node, name))

    def copy(self, order: str = "K") -> Tracer:
        return self.trace.wrap(self.node)

    def _rearranged(self, order: Sequence[int | None]) -> Tracer:
        return self.trace.wrap(build.rearrange(self.node, meta.literal(tuple(order), Kind.ORDER)))

    def _positions(self, axes: Any) -> tuple[int, ...]:
        return np.lib.array_utils.normalize_axis_tuple(self._axis(axes), self.ndim)

    def transpose(self, *axes: Any) -> Tracer:
        listed = self._axis(axes[0]) if len(axes) == 1 else axes
        listed = (listed,) if isinstance(listed, int) else listed
        order = self._positions(listed) if listed else tuple(reversed(range(self.ndim)))
        if len(order) != self.ndim:
            raise ValueError(f"axes {listed} don't match an array of {self.ndim} axes")
        return self._rearranged(order)

    def _moved(self, source: Any, destination: Any) -> Tracer:
        sources, destinations = self._positions(source), self._positions(destination)
        if len(sources) != len(destinations):
            raise ValueError("moveaxis needs as many destinations as sources")
        moved = dict(zip(destinations, sources))
        others = (at for at in range(self.ndim) if at not in sources)
        return self._rearranged(
            [moved[at] if at in moved else next(others) for at in range(self.ndim)]
        )

    def swapaxes(self, axis1: int, axis2: int) -> Tracer:
        (first,), (second,) = self._positions(axis1), self._positions(axis2)
        return self._rearranged(
            [{first: second, second: first}.get(at, at) for at in range(self.ndim)]
        )

    def squeeze(self, axis: Any = None) -> Tracer:
        ones = [at for at, size in enumerate(self.shape) if size == 1]
        dropped = ones if axis is None else self._positions(axis)
        if not set(dropped) <= set(ones):
            raise ValueError(f"cannot squeeze axis {axis}: its size is not 1")
        return self._rearranged([at for at in range(self.ndim) if at not in dropped])

    def __getitem__(self, index: Any) -> Tracer:
        parts = index if isinstance(index, tuple) else (index,)
        whole = [isinstance(part, slice) and part == slice(None) for part in parts]
        if not all(full or part is None or part is ... for full, part in zip(whole, parts)):
            refuse(
                "a traced array takes only `:`, `...` and None as indices",
                "use np.split, or index outside",
            )
        rest = self.ndim - whole.count(True)
        if sum(part is ... for part in parts) > 1:
            raise IndexError("an index can only have a single `...`")
        if rest < 0:
            raise IndexError(f"too many indices for an array of {self.ndim} axes")
        axes, order = iter(range(self.ndim)), list[int | None]()
        for part in parts:
            order += (
                [None] if part is None else [next(axes) for _ in range(rest if part is ... else 1)]
            )
        return self._rearranged([*order, *axes])

    T = property(transpose)

    @property
    def ndim(self) -> int:
        return len(self.trace.example(self.node.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.to_numpy(self.trace.example(self.node.dtype) or "float64")

    @property
    def shape(self) -> tuple[Any, ...]:
        """Traced sizes, so that arithmetic on them serves every size."""
        return tuple(self._call("size", self, axis) for axis in range(self.ndim))

    @property
    def size(self) -> Any:
        return self._call("size", self)

    def _concrete(self, what: str, advice: str) -> Any:
        value = self.trace.concretise(self.node)
        if value is None:
            kind = "a float argument" if self.node.host else "a traced array"
            refuse(f"{what} needs the value of {kind}, which is not known while tracing", advice)
        return value

    def __bool__(self) -> bool:
        return bool(
            self._concrete("branching", "use np.where(condition, a, b), or a bool or int argument")
        )

    def __index__(self) -> int:
        return int(
            self._concrete("an integer", "compute it outside the function and pass it as an int")
        )

    __int__ = __index__

    def __float__(self) -> float:
        return float(
            self._concrete("float(), or a function of `math`,", "use NumPy's function, or an op")
        )

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d traced value")
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        advice = "use ops, operators and the functions of the opdef language"
        return np.array(self._concrete("this call", advice), dtype)

    def _unsupported(self, what: str, *arguments: Any) -> NoReturn:
        refuse(f"{what} cannot be traced", "do it outside the function, and pass the result in")

    __matmul__ = __rmatmul__ = partialmethod(_unsupported, "a matrix product")
    __iter__ = partialmethod(_unsupported, "iterating over an array")
    __setitem__ = partialmethod(_unsupported, "assigning to elements")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        self._unsupported(f"`.{name}`")

    def __repr__(self) -> str:
        return f"<traced {'number' if self.node.host else 'array'}>"

    def __hash__(self) -> int:
        """A size must find its entry in a set or a dict."""
        if self.node.host or self.node in self.trace.known:
            return hash(self._concrete("a set or dict look-up", "pass it as an int or a string"))
        return id(self)

    def __format__(self, spec: str) -> str:
        value = None if self.level.closed else self.trace.concretise(self.node)
        return repr(self) if value is None else format(value, spec)

    __str__ = partialmethod(__format__, "")

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._concrete("round()", "use np.rint"), digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self._operator("floor_divide", other), self._operator("remainder", other)

    if TYPE_CHECKING:

        def __sub__(self, other: Any) -> Any: ...


def _without_caller(problem: TypeError) -> str:
    """Python starts a message about arguments with the name of a function that is private here."""
    return re.sub(r"^\S+\(\) ", "it ", str(problem.args[0]))


_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_OTHERS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "abs",
    "invert": "invert",
}
for _method, _name in (_ARITHMETIC | _OTHERS).items():
    setattr(Tracer, f"__{_method}__", partialmethod(Tracer._operator, _name))
for _method, _name in _ARITHMETIC.items():
    setattr(Tracer, f"__r{_method}__", partialmethod(Tracer._reflected, _name))
