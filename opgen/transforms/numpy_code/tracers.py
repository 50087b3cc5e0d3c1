"""The stand-ins for Python's numbers, and for arrays that have NumPy's methods."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import cache, partialmethod
from typing import Any, NoReturn

import numpy as np

from opgen import bridges
from opgen.ir import build, dtypes, meta
from opgen.ir.node import Kind, Node
from opgen.transforms import parts
from opgen.transforms.diagnostics import refuse, refuse_leak
from opgen.transforms.numpy_code.calls import ARITHMETIC, Numeric
from opgen.transforms.numpy_code.functions import dtype_name
from opgen.transforms.tracer import Tracer, home_of


class _Disguised(Numeric):
    """Passes `isinstance` for the type that it stands for.

    It never poses as a tensor, since PyTorch's C++ would believe that and read its memory. JAX sees
    its true class, and so leaves an operator between one of its arrays and a tracer to the tracer.
    """

    def stands_for(self) -> type:
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        frame = sys._getframe(1)
        if frame.f_back and frame.f_globals.get("__name__") == "abc":
            frame = frame.f_back
        ours = str(frame.f_globals.get("__name__")).partition(".")[0] in ("opgen", "jax")
        if ours or self.level.closed:
            return type(self)
        self.level.trace.tests_types |= "isinstance" in frame.f_code.co_names
        return self.stands_for()

    def as_array(self) -> ArrayTracer:
        return ArrayTracer.of(self)

    def _leaves_to(self, other: Any) -> bool:
        """A number beside a tensor follows PyTorch's rules."""
        is_tensor = not isinstance(home_of([other]), type)
        return is_tensor and issubclass(self.stands_for(), int | float | np.generic)


class _TakenByTorch(_Disguised):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Having this lets PyTorch's functions take one. During a trace they never call it."""
        refuse_leak()


class NumberTracer(_TakenByTorch):
    """A float argument, or an expression of those and of sizes."""

    def stands_for(self) -> type:
        return bool if self.node.kind is Kind.BOOL else float


class SizeTracer(_Disguised):
    """A size, or an int that is computed from sizes."""

    def stands_for(self) -> type:
        return _symbolic_int(sys.modules["torch"].SymInt) if "torch" in sys.modules else int


@cache
def _symbolic_int(symbol: type) -> type:
    """Only as a `SymInt` does an object pass for an int in all of PyTorch's signatures."""
    return type("int", (int, symbol), {})


class ArrayTracer(_TakenByTorch):
    @classmethod
    def of(cls, tracer: Tracer) -> ArrayTracer:
        same = cls(tracer.node, tracer.trace.level, tracer.home)
        same.memory, same._writes_seen = tracer.memory, tracer._writes_seen
        return same

    def stands_for(self) -> type:
        if not isinstance(self.home, type) or not self.level.trace.faithful:
            return type(self)
        if self.home is np.ndarray and not self.memory.outside and not self.ndim:
            return self.dtype.type  # what NumPy computes has no 0-d arrays
        if bridges.is_jax_class(self.home):  # JAX's own tracers only pose as its arrays
            return sys.modules["jax"].Array  # type: ignore[no-any-return]
        return self.home

    def _in_place(self, name: str, other: Any) -> Any:
        result, kind = self._operator(name, other), self.stands_for()
        if result is NotImplemented or self.node.host or not hasattr(kind, "__iadd__"):
            return result
        example, node = self.trace.example, result.node
        # Where NumPy would raise, since the result does not fit, the name is only bound anew.
        fits = example(node.shape) == example(self.node.shape) and node.kind is self.node.kind
        if not fits:
            return result
        if node.kind is not Kind.REAL:
            node = self._stored(node, self.dtype)
        elif example(node.dtype) != example(self.node.dtype):
            node = build.typed(node, self.node.dtype)
        return self.write(node)

    def _method(self, name: str, *args: Any, **keywords: Any) -> Any:
        return self._call(name, self, *args, **keywords)

    sum, mean = partialmethod(_method, "sum"), partialmethod(_method, "mean")
    max, min = partialmethod(_method, "max"), partialmethod(_method, "min")
    argmax, argmin = partialmethod(_method, "argmax"), partialmethod(_method, "argmin")
    any, all = partialmethod(_method, "any"), partialmethod(_method, "all")
    cumsum, cumprod = partialmethod(_method, "cumsum"), partialmethod(_method, "cumprod")
    clip, take = partialmethod(_method, "clip"), partialmethod(_method, "take")
    ravel, repeat = partialmethod(_method, "ravel"), partialmethod(_method, "repeat")

    def reshape(self, first: Any, /, *others: Any, **keywords: Any) -> Any:
        return self._call("reshape", self, (first, *others) if others else first, **keywords)

    def flatten(self, order: str = "C") -> Any:
        return self._call("ravel", self, order).__copy__()

    def var(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        call = self._call
        centred = call("subtract", self, call("mean", self, axis, keepdims=True))
        total = call("sum", call("pow", centred, 2), axis, keepdims=keepdims)
        return call("divide", total, np.maximum(call("size", self, axis=axis) - ddof, 0))

    def std(self, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        return np.sqrt(self.var(axis, ddof=ddof, keepdims=keepdims))

    def _stored(self, node: Node, dtype: Any) -> Node:
        return self.trace.types.astype(node, dtype_name(dtype))

    def astype(self, dtype: Any, copy: bool = True) -> Tracer:
        result = self.trace.wrap(self._stored(self.read(), dtype), home_of([self]))
        if not copy and np.dtype(dtype) == self.dtype:
            result.share(self.memory)
        return result

    def view(self, dtype: Any) -> Tracer:
        source, name = self.dtype.name, dtypes.name_of(np.dtype(dtype))
        if name is None or dtypes.ITEM_BYTES[name] != self.dtype.itemsize:
            refuse("a traced array is viewed only as a real type of its own width", "use shifts")
        node = self.read()
        node = node if name == source else self.trace.types.reinterpreted(node, source, name)
        view = self.trace.wrap(node, home_of([self]))
        view.share(self.memory)
        return view

    def copy(self, order: str = "K") -> Tracer:
        return self.__copy__()

    def _rearranged(self, order: Sequence[int | None]) -> Tracer:
        node = build.rearrange(self.read(), meta.literal(tuple(order), Kind.ORDER))
        view = self.trace.wrap(node, home_of([self]))
        view.share(self.memory)
        return view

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
        trace, whole = self.trace, self.read()
        part = parts.subscript(trace, whole, index)
        found = trace.wrap(trace.types.moved(part.node, whole), home_of([self, index]))
        items = index if isinstance(index, tuple) else (index,)
        if part.is_view and (part.rank or any(item is ... for item in items)):  # else a scalar
            found.share(self.memory)
        return found

    def __setitem__(self, index: Any, value: Any) -> None:
        self.write(parts.assigned(self, index, value))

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
        return tuple(self._call("size", self.node, axis) for axis in range(self.ndim))

    @property
    def size(self) -> Any:
        return self._call("size", self.node)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        """In `table[ids]`, NumPy gives a traced index no other say."""
        trace, node = self.trace, self.read()
        is_index = node.kind is Kind.INT and trace.concretise(node) is None
        if not is_index or (elements := trace.elements(node)) is None:
            return super().__array__(dtype, copy)
        found = np.array(elements, dtype)
        found.flags.writeable = bool(copy)  # An update would not reach this array.
        return found

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d traced value")
        return int(self.shape[0])

    def _unsupported(self, what: str, *arguments: Any) -> NoReturn:
        refuse(f"{what} cannot be traced", "do it outside the function, and pass the result in")

    __matmul__ = __rmatmul__ = partialmethod(_unsupported, "a matrix product")

    def __iter__(self) -> Iterator[Any]:
        if self.node not in self.trace.known:
            return (self[at] for at in range(len(self)))
        values: list[Any] = self.trace.concretise(self.node)
        return iter(values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "level", "home", "memory", "_writes_seen"):
            self._unsupported(f"setting `.{name}`")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "at" and bridges.is_jax_class(self.stands_for()):
            refuse("`.at` cannot be traced", "write `y = x.copy()`, and then `y[i] = v`")
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        self._unsupported(f"`.{name}`")


for _method, _name in ARITHMETIC.items():
    setattr(ArrayTracer, f"__i{_method}__", partialmethod(ArrayTracer._in_place, _name))
