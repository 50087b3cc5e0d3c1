"""Operators and NumPy's functions on tracers."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np

from opgen.ir.node import Node
from opgen.language.functions import NUMPY_FUNCTIONS
from opgen.transforms.diagnostics import TraceError, refuse
from opgen.transforms.numpy_code import functions
from opgen.transforms.numpy_code.operands import is_huge
from opgen.transforms.tracer import Tracer, home_of

_KEYWORDS = {"a_min": "min", "a_max": "max"}
# What NumPy's functions call their first parameter.
_FIRST = ("a", "A", "m", "arr", "ary", "array", "arrays", "tup", "prototype")
_NO_WRITING = "a traced value cannot be written into an array"
_METHODS = ("var", "std", "squeeze", "swapaxes", "transpose", "moveaxis", "astype", "copy")
_TAKE_AXES = ("sum", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "any", "all")


class Numeric(Tracer):
    """A tracer that NumPy's functions take."""

    __array_priority__ = 1000.0

    def as_array(self) -> Any:
        """The same value and memory, with the methods of a NumPy array."""
        raise NotImplementedError

    def _call(self, name: str, *args: Any, **keywords: Any) -> Any:
        """What `np.name(*args)` means in a formula."""
        if name in functions.FUNCTIONS:
            return self._moving(name, *args, **keywords)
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
        if name in (*_TAKE_AXES, "expand_dims") and len(args) > 1:
            args = (args[0], self._axis(args[1]), *args[2:])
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
        made = trace.wrap(result, home_of((*args, *keywords.values())))
        if name == "expand_dims":
            made.share(self.memory)
        return made

    def _moving(self, name: str, first: Any, *args: Any, **keywords: Any) -> Any:
        """A call of one of `functions`."""
        trace, function = self.trace, functions.FUNCTIONS[name]
        home = home_of((first, *args, *keywords.values()))
        if keywords.pop("out", None) is not None or (
            name in functions.UPDATES and not isinstance(first, Tracer)
        ):
            refuse(_NO_WRITING, "make that array from a traced one, as with np.zeros_like")
        try:
            inspect.signature(function).bind(trace, first, *args, **keywords)
        except TypeError as problem:
            refuse(f"np.{name} cannot be traced like this", str(problem))
        source: Any = [*map(trace.lift, first)] if name in functions.JOINS else trace.lift(first)
        result = function(trace, source, *args, **keywords)
        nodes = [result] if isinstance(result, Node) else result
        if name in functions.MOVES:
            nodes = [trace.types.moved(node, source) for node in nodes]
        if name in functions.UPDATES:
            first.write(nodes[0])
            return None
        made = [trace.wrap(node, home) for node in nodes]
        for each in made if name in functions.VIEWS and isinstance(first, Tracer) else ():
            each.share(first.memory)
        return made[0] if isinstance(result, Node) else type(result)(made)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            refuse(_NO_WRITING, "write `a = a + b`, not `a += b`")
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._call({"expit": "sigmoid"}.get(name, name), *args, **keywords)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, keywords: Any
    ) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if not args and (first := next((key for key in _FIRST if key in keywords), None)):
            keywords = dict(keywords)
            args = (keywords.pop(first),)
        if name in ("ndim", "shape") or (name == "size" and len(args) + len(keywords) == 1):
            return getattr(self.as_array(), name)
        if name == "transpose":
            args, keywords = (*args, *keywords.values()), {}
        if name in _METHODS:
            method = getattr(self.as_array(), "_moved" if name == "moveaxis" else name)
            try:
                inspect.signature(method).bind(*args[1:], **keywords)
            except TypeError as problem:
                refuse(f"np.{name} cannot be traced like this", str(problem))
            return method(*args[1:], **keywords)
        return self._call(name, *args, **keywords)

    def _axis(self, value: Any) -> Any:
        """An axis argument in Python's ints and tuples."""
        if isinstance(value, Tracer):
            if value.node.host:
                return value
            value = value.concrete("an axis", "pass it as an int")
        if isinstance(value, list | tuple):
            return tuple(map(self._axis, value))
        return int(value) if isinstance(value, np.integer) else value

    def _leaves_to(self, other: Any) -> bool:
        """Whether an operator is for its right operand to carry out."""
        return False

    def _operator(self, name: str, *others: Any) -> Any:
        if any(map(self._leaves_to, others)):
            return NotImplemented
        return self._call(name, self, *others)

    def _reflected(self, name: str, other: Any) -> Any:
        return self._call(name, other, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self._operator("floor_divide", other), self._operator("remainder", other)


def _without_caller(problem: TypeError) -> str:
    """Python starts a message about arguments with the name of a function that is private here."""
    return re.sub(r"^\S+\(\) ", "it ", str(problem.args[0]))


ARITHMETIC = {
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
OTHER_OPERATORS = {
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
for _method, _name in (ARITHMETIC | OTHER_OPERATORS).items():
    setattr(Numeric, f"__{_method}__", partialmethod(Numeric._operator, _name))
for _method, _name in ARITHMETIC.items():
    setattr(Numeric, f"__r{_method}__", partialmethod(Numeric._reflected, _name))
