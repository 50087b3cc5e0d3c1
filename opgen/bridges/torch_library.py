"""`to_torch`: an op or a fused function as an operator that torch.compile can capture."""

from __future__ import annotations

import copy
import secrets
import sys
import weakref
from collections.abc import Callable
from typing import Any

from opgen.bridges.pytorch import private
from opgen.runtime import stored
from opgen.runtime.op import op_of

# Of ops. A transformed function holds its own operator, and the two are freed together.
_registered: dict[Callable[..., Any], Any] = {}


def to_torch(op: Callable[..., Any]) -> Any:
    """Register an op, its gradient or a transformed function with `torch.library`.

    The operator takes and returns just what `op` does, and works under
    `torch.compile(fullgraph=True)`. Eager code does not need it.
    """
    from opgen.transforms.traced import Traced

    if op_of(op) is None and not isinstance(op, Traced):
        raise TypeError(
            f"to_torch takes an op or the result of opgen.fuse, not {type(op).__name__}"
        )
    if isinstance(op, Traced):
        if "_torch_operator" not in vars(op):
            vars(op)["_torch_operator"] = _register(op, fused=True)
        return vars(op)["_torch_operator"]
    if op not in _registered:
        _registered[op] = _register(op, fused=False)
    return _registered[op]


def _refuse_hidden_tangents(values: list[Any]) -> None:
    """A graph that Dynamo runs as it is enters forward mode unseen, and tangents would be lost."""
    import torch

    if private.forward_level() >= 0 or private.transforming():
        return
    for value in values:
        if type(value) is torch.Tensor and private.unpack_dual(value, 0)[1] is not None:
            raise RuntimeError(
                'opgen cannot follow forward_ad under torch.compile(backend="eager"); '
                "use another backend, or torch.func.jvp"
            )


def _register(op: Any, fused: bool) -> Any:
    """A composite operator: tracing it records those of `operators`, and their gradients."""
    import torch

    from opgen.bridges.pytorch.operators import LIBRARY

    def body(*args: Any, **kwargs: Any) -> Any:
        if not private.dispatch_modes():
            _refuse_hidden_tangents([*args, *kwargs.values()])
        elif fused:  # it is Python code, which may do anything with a number
            for symbol, plain in ((torch.SymInt, int), (torch.SymFloat, float)):
                args, kwargs = private.tree_map_only(symbol, plain, (args, kwargs))
            if private.DYNAMO in sys.modules:
                from opgen.bridges.pytorch.guards import guard_compiled_code

                guard_compiled_code(op, args, kwargs)
        return op(*args, **kwargs)

    # AOTAutograd's disk cache knows an operator only by its name. A hit from another process
    # could be of an older definition, and would call operators that nothing here has registered.
    name = f"op_{stored.label(getattr(op, '__name__', 'fused'))}_{secrets.token_hex(6)}"
    LIBRARY.define(f"{name}(...) -> ...", tags=[torch.Tag.pt2_compliant_tag])
    # PyTorch never drops what is registered with it, and `body` may hold a whole model.
    LIBRARY.impl(name, weakref.proxy(body), "CompositeImplicitAutograd")
    packet = getattr(torch.ops.opgen, name)
    if fused:  # once it is gone, PyTorch makes an idle one for code that lists every operator
        namespace = vars(torch.ops.opgen)
        namespace[name] = weakref.proxy(packet, lambda _: namespace.pop(name))
    # No schema can say "a tensor or a number", hold a 64-bit seed or describe a fused function's
    # results, so calls go to the composite's body without being boxed for the dispatcher.
    private.bypass_dispatcher(packet, body)
    packet.default.__doc__ = op.__doc__
    packet.default.__reduce_ex__ = lambda _: (to_torch, (op,))
    packet.default.__deepcopy__ = lambda memo: to_torch(copy.deepcopy(op, memo) if fused else op)
    packet.default._opgen_source = op
    return packet.default
