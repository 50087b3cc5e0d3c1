"""Ops made straight from an opdef, with no build."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opgen.caching import Memo
from opgen.language import folder, library
from opgen.language.operation import Operation
from opgen.runtime.op import Op

_restored = Memo["LoadedOp"]()


class LoadedOp:
    """Stands for a generated function. Unlike one, it pickles whole, for processes that lack it."""

    __name__: str
    __call__: Callable[..., Any]
    each: Callable[..., Any]
    grad: LoadedOp
    _opgen: tuple[Op, str]

    def __reduce__(self) -> tuple[Any, ...]:
        op, direction = self._opgen
        return _restore, (library.carried(op.operation), direction)

    def __repr__(self) -> str:
        return f"<opgen op {self.__name__}>"


def _wrap(function: Callable[..., Any]) -> LoadedOp:
    # A class of its own makes the function its `__call__`, with no frame in between.
    members = {"__call__": staticmethod(function), "__doc__": function.__doc__}
    wrapper: LoadedOp = type(function.__name__, (LoadedOp,), members)()
    functools.update_wrapper(wrapper, function)
    return wrapper


def from_operation(operation: Operation) -> LoadedOp:
    from opgen.codegen import python_module

    op = Op(lambda: operation)
    source, op_name = python_module.api_source(operation)
    namespace: dict[str, Any] = {"__name__": "opgen", op_name: op}
    exec(compile(source, f"<op {operation.name}>", "exec"), namespace)
    forward = _wrap(namespace[operation.name])
    backward = _wrap(namespace[f"{operation.name}_grad"]) if operation.differentiable else None
    op.publish(forward, backward)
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
