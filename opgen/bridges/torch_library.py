"""`to_torch`: an op or a fused function as an operator of `torch.library`."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from opgen.bridges.pytorch import private
from opgen.runtime import stored
from opgen.runtime.op import op_of

# Of ops. A transformed function holds its own operator, and the two are freed together.
_registered: dict[Callable[..., Any], Any] = {}
_numbers = itertools.count()


def to_torch(op: Callable[..., Any]) -> Any:
    """Register an op, its gradient or a transformed function with `torch.library`.

    The operator takes and returns just what `op` does. It is for code that wants an operator, as
    `torch.library.opcheck` does: neither eager code nor `torch.compile` needs one.
    """
    from opgen.transforms.traced import Traced

    if op_of(op) is None and not isinstance(op, Traced):
        raise TypeError(
            f"to_torch takes an op or the result of opgen.fuse, not {type(op).__name__}"
        )
    if isinstance(op, Traced):
        if "_torch_operator" not in vars(op):
            vars(op)["_torch_operator"] = _register(op)
        return vars(op)["_torch_operator"]
    if op not in _registered:
        _registered[op] = _register(op)
    return _registered[op]


def _register(op: Any) -> Any:
    import torch

    from opgen.bridges.pytorch.operators import composite

    private.break_graph("call opgen.to_torch outside the compiled function")

    def plain(value: Any) -> Any:
        kind = {torch.SymInt: int, torch.SymFloat: float}.get(type(value))
        return kind(value) if kind else value

    def body(*args: Any, **kwargs: Any) -> Any:
        if not op_of(op):  # it is Python code, which may do anything with a number
            args, kwargs = tuple(map(plain, args)), {k: plain(v) for k, v in kwargs.items()}
        return op(*args, **kwargs)

    name = f"op_{stored.label(getattr(op, '__name__', 'fused'))}_{next(_numbers)}"
    operator, namespace = composite(name, body), vars(torch.ops.opgen)
    # Once it is gone, PyTorch makes an idle one for code that lists every operator.
    namespace[name] = weakref.proxy(operator.overloadpacket, lambda _: namespace.pop(name))
    operator.__doc__, operator._opgen_source = op.__doc__, op
    operator.__reduce_ex__ = lambda _: (to_torch, (op,))
    operator.__deepcopy__ = lambda memo: to_torch(op if op_of(op) else copy.deepcopy(op, memo))
    private.builders_by_id()[id(operator)] = _as_its_source
    weakref.finalize(operator, private.builders_by_id().pop, id(operator))
    return operator


def _as_its_source(builder: Any, operator: Any) -> Any:
    """Dynamo takes the operator for the op itself."""
    source = private.sources.AttrSource(builder.source, "_opgen_source")
    return private.builder(builder.tx, source)(operator._opgen_source)
