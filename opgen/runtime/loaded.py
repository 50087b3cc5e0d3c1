"""Ops made straight from an opdef, with no build."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opgen.caching import Memo
from opgen.language import folder, library
from opgen.language.operation import Operation
from opgen.runtime.linking import Link
from opgen.runtime.op import Op

_restored = Memo["LoadedOp"]()


def _call(op: LoadedOp, /, *args: Any, **kwargs: Any) -> Any:
    return op.function(*args, **kwargs)


class _Forwarding(property):
    """A `__call__` that runs no Python, whose frame would cost as much as a small op.

    Dynamo follows only functions, so to whoever inspects it, it is `_call`. No base class can give
    the call instead: JAX refuses a `staticmethod`, and Dynamo hides a `partial`'s attributes.
    """

    def __getattribute__(self, name: str) -> Any:
        return getattr(_call, name)


class LoadedOp:
    """Stands for a generated function. Unlike one, it pickles whole, for processes that lack it."""

    __name__: str
    each: Callable[..., Any]
    grad: LoadedOp
    _opgen: tuple[Op, str]
    __call__: Callable[..., Any] = _Forwarding(operator.attrgetter("function"))  # type: ignore[assignment]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        # `help` shows the signature only of what has a `__get__`, which Dynamo 2.10 cannot follow.
        self.__doc__ = f"{function.__name__}{inspect.signature(function)}\n\n{function.__doc__}"

    def __reduce__(self) -> tuple[Any, ...]:
        op, direction = self._opgen
        return _restore, (library.carried(op.operation), direction)

    def __repr__(self) -> str:
        return f"<opgen op {self.__name__}>"


def from_operation(operation: Operation) -> LoadedOp:
    from opgen.codegen import python_module

    link = Link(Op(lambda: operation))
    source, op_name = python_module.api_source(operation)
    namespace: dict[str, Any] = {"__name__": "opgen", op_name: link}
    exec(compile(source, f"<op {operation.name}>", "exec"), namespace)
    del namespace["__name__"]  # Dynamo would look for the functions' globals in that module
    forward = LoadedOp(namespace[operation.name])
    backward = LoadedOp(namespace[f"{operation.name}_grad"]) if operation.differentiable else None
    link.publish(forward, backward)
    return forward


def _restore(carried: dict[str, Any], direction: str) -> LoadedOp:
    name = next(iter(carried))
    forward = _restored.get(
        repr(carried), lambda: from_operation(library.from_carried(carried)[name])
    )
    return forward if direction == "forward" else forward.grad


def load(path: str | os.PathLike[str]) -> LoadedOp:
    """The op of an opdef file. Its gradient is `.grad`. It may call the opdefs beside it."""
    if not Path(path).is_file():
        raise FileNotFoundError(
            f"no opdef file at {os.fspath(path)[:200]!r}; for text, use opgen.loads"
        )
    return from_operation(folder.load_file(Path(path)))


def loads(text: str) -> LoadedOp:
    """The op of an opdef's text. Its gradient is `.grad`."""
    if not isinstance(text, str):
        raise TypeError(
            f"opgen.loads takes a str, not {type(text).__name__}; for a file, use opgen.load"
        )
    return from_operation(folder.load_text(text))
