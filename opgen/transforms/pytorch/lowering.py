"""From PyTorch's operators to nodes. Its decompositions reduce all others to those of the table."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor

from opgen.bridges.pytorch import private
from opgen.ir import build, dtypes, meta
from opgen.ir.node import Kind, Node
from opgen.transforms import parts
from opgen.transforms.pytorch import indexing, pointwise
from opgen.transforms.pytorch.arguments import leaves, mapped
from opgen.transforms.pytorch.decompositions import DECOMPOSITIONS
from opgen.transforms.pytorch.movement import VIEWS
from opgen.transforms.pytorch.operators import Operator, as_array, dtype_name
from opgen.transforms.pytorch.subscripts import checked_index
from opgen.transforms.pytorch.table import MOVES, ROWS
from opgen.transforms.pytorch.tensors import Invalid, TensorTracer, Unsupported
from opgen.transforms.tracer import Recorder, home_of

_CONVERSIONS = ("to", "type_as", "_to_copy")
# The random operators that read no element of their tensor.
_SAMPLERS = frozenset(
    {"rand_like", "randn_like", "randint_like", "bernoulli_", "uniform_", "normal_", "random_"}
    | {"exponential_", "cauchy_", "geometric_", "log_normal_"}
)
# Their rows serve every size, though the code that calls them may have computed with its sizes.
_TAKE_SIZES = frozenset(
    {"view", "reshape", "_unsafe_view", "unflatten", "slice", "narrow", "select", "roll"}
    | {"repeat", "repeat_interleave", "pad", "constant_pad_nd", "topk", "one_hot"}
)
# What stands for an argument in the run on small tensors, which its own value might not fit.
_SMALL: dict[str, dict[str, Callable[[Any], Any]]] = {
    "topk": {"k": lambda _: 1},
    "pad": {"pad": lambda given: [0] * len(given)},
    "constant_pad_nd": {"pad": lambda given: [0] * len(given)},
    "repeat": {"repeats": lambda given: [min(count, 1) for count in given]},
    "repeat_interleave": {"output_size": lambda _: None},
    "one_hot": {"num_classes": lambda given: 2 if given > 0 else given},
    "embedding": {"padding_idx": lambda _: -1},
}


def _name(op: Any) -> str:
    name: str = op.overloadpacket.__name__
    return name


class _Schema(NamedTuple):
    defaults: dict[str, Any]  # of every argument, in order
    takes_sizes: bool
    is_mutable: bool
    moves: bool  # it writes to `out`, or changes the shape of its argument


@cache
def _schema(op: Any) -> _Schema:
    arguments = private.schema_of(op).arguments
    return _Schema(
        {each.name: each.default_value for each in arguments},
        any("SymInt" in str(each.real_type) for each in arguments),
        private.schema_of(op).is_mutable,
        Tag.inplace_view in op.tags or any(each.is_out for each in arguments),
    )


def _viewing(view: TensorTracer, base: TensorTracer) -> TensorTracer:
    view.share(base.memory)
    view.is_view = True
    return view


class TorchLowering:
    def __init__(self, trace: Recorder) -> None:
        self._trace = trace
        self._open: list[Any] = []  # the operators that are being decomposed, outermost first
        self._seen: list[Any] = []  # those that the innermost composite has called
        self.replaying = False

    def composite(
        self, name: str, run: Callable[[], Any], arguments: Any, is_pointwise: bool = False
    ) -> Any:
        """Runs PyTorch's code, which sees the sizes of this call.

        Unless it only forwards to one operator, or is pointwise, it may have computed with them.
        """
        outer, self._seen = self._seen, []
        try:
            result = run()
        finally:
            seen, self._seen = self._seen, outer
        working = [op for op in seen if _name(op) not in _CONVERSIONS]
        is_long = len(working) > 1 and not all(map(pointwise.is_pointwise, working))
        if not is_pointwise and (is_long or any(_name(op) in _TAKE_SIZES - {name} for op in seen)):
            self._pin(arguments)
        return result

    def _pin(self, arguments: Any) -> None:
        for each in leaves(arguments):
            if isinstance(each, TensorTracer):
                self._trace.pin(each.node.shape)

    def __call__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._seen.append(op)
        args, kwargs = mapped(self._adopted, (args, kwargs))
        self._open.append(op)
        try:
            return self._lowered(op, args, kwargs)
        finally:
            self._open.pop()

    def subscript(self, tensor: TensorTracer, index: Any, *value: Any) -> Any:
        """`tensor[index]`, or the assignment of a value to it. Traced sizes in it stay so."""
        self._seen.append(torch.ops.aten.slice.Tensor)
        trace, index = self._trace, checked_index(index)
        if value:
            node = parts.assigned(tensor, index, value[0], tensor.device)
            return self._write(tensor, TensorTracer(node, trace.level, tensor.device))
        whole = tensor.read()
        part = parts.subscript(trace, whole, index, tensor.device)
        found = self._wrap(trace.types.moved(part.node, whole), tensor.device)
        return _viewing(found, tensor) if part.is_view else found

    def reshape(self, tensor: TensorTracer, sizes: Any) -> Any:
        """As the operator, which would take no traced size."""
        call = Operator(self._trace, "reshape", dtype_name(tensor.dtype), rounds=False)
        node = self._trace.types.moved(VIEWS["reshape"](call, tensor, sizes), tensor.node)
        return _viewing(self._wrap(node, tensor.device), tensor)

    def _adopted(self, value: Any) -> Any:
        """A real tensor here is one that PyTorch's code has made from numbers and sizes."""
        if not isinstance(value, Tensor) or isinstance(value, TensorTracer):
            return value
        trace = self._trace
        if value.ndim:
            trace.pin(None)
            node = trace.capture(value, constant=True)
        else:
            node = build.typed(trace.lift(value.item()), meta.dtype(dtype_name(value.dtype)))
        return TensorTracer(node, trace.level, value.device)

    def _lowered(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = _name(op)
        if name in ("item", "_local_scalar_dense", "is_nonzero"):
            if (value := args[0].known_value()) is None:
                raise Unsupported("it needs the value of a traced tensor, which is not known yet")
            return bool(value) if name == "is_nonzero" else value
        if name in _SAMPLERS or name == "dropout":
            return self._drawn(op, args, kwargs)
        if _schema(op).moves:
            raise Unsupported("it writes into a tensor")
        if name.endswith("_") and _schema(op).is_mutable:
            plain = name.replace("__i", "__") if name.startswith("__") else name[:-1]
            run = getattr(torch.ops.aten, plain)
            return self._write(args[0], self.composite(plain, lambda: run(*args, **kwargs), args))
        if op is torch.ops.aten.view.dtype:
            return self._reinterpreted(*args, **kwargs)
        if op.namespace == "aten" and name in ROWS:
            return self._by_row(op, args, kwargs)
        if name == "convert_element_type":
            return args[0].to(args[1])
        return self._decomposed(op, args, kwargs)

    def _reinterpreted(self, tensor: TensorTracer, dtype: torch.dtype) -> TensorTracer:
        if dtype.itemsize != tensor.dtype.itemsize:
            raise Unsupported("it reads a tensor's bits as a type of another width")
        node, names = (
            build.stop_gradient(tensor.read()),
            (dtype_name(tensor.dtype), dtype_name(dtype)),
        )
        node = node if dtype == tensor.dtype else self._trace.types.reinterpreted(node, *names)
        return _viewing(self._wrap(node, tensor.device), tensor)

    def _decomposed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def run() -> Any:
            own = DECOMPOSITIONS.get(_name(op)) if op.namespace == "aten" else None
            found = (own or op.decompose)(*args, **kwargs)
            if found is not NotImplemented:
                return found
            # That of a random operator draws other numbers than its kernel.
            decomposition = private.decompositions.get(op)
            if decomposition and Tag.nondeterministic_seeded not in op.tags:
                with private.no_autocast():
                    found = decomposition(*args, **kwargs)
            if found is NotImplemented:
                raise Unsupported(f"opgen has no form of {self._open[0].overloadpacket}")
            return found

        if _schema(op).takes_sizes:
            self._pin(args)
        return mapped(self._adopted, self.composite("", run, args, pointwise.is_pointwise(op)))

    def _by_row(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        trace, name = self._trace, _name(op)
        is_view = name in VIEWS
        given = leaves((args, kwargs))
        device = home_of(given)
        for each in given:
            if isinstance(each, TensorTracer) and each.ndim and each.device != device:
                raise Invalid(f"{name} got tensors on {each.device} and on {device}")
        types = [dtype_name(args[0].dtype)] if is_view else self._result_types(op, args, kwargs)
        # A decomposition converts back to its input's type, where a kernel would not round yet.
        rounds = _name(self._open[0]) in _CONVERSIONS
        call = Operator(trace, name, types[0], rounds)
        defaults = _schema(op).defaults
        found = ROWS[name](call, **defaults | dict(zip(defaults, args)) | kwargs)
        nodes = [found] if isinstance(found, Node) else found
        if not all(each.node.host for each in given if isinstance(each, TensorTracer)):
            nodes = list(map(self._typed, nodes, itertools.cycle(types)))
        repeatable = name in pointwise.ROWS or name in MOVES
        if repeatable and nodes[0].kind is Kind.REAL and not nodes[0].host:
            # Should a comparison follow, this step is repeated with PyTorch's roundings.
            operands = [each.node for each in given if isinstance(each, TensorTracer)]
            trace.types.floats.remember(nodes[0], types[0], operands)
        results = [self._wrap(node, device) for node in nodes]
        for each in results if is_view else ():
            _viewing(each, args[0])
        return results[0] if isinstance(found, Node) else type(found)(results)

    def _wrap(self, node: Node, device: Any) -> TensorTracer:
        node = build.stop_gradient(node) if self._trace.torch.detaches() else node
        return TensorTracer(node, self._trace.level, device)

    def _result_types(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[str]:
        """PyTorch itself tells them, or refuses the call, on tensors with sizes of 2."""

        def small(numbers: bool, value: Any) -> Any:
            if not isinstance(value, TensorTracer):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            if numbers and value.node.host:
                return self._trace.example(value.node)
            if _name(op) in indexing.ROWS:  # where the only position that always fits is 0
                return torch.zeros((1,) * value.ndim, dtype=value.dtype)
            return torch.ones((2,) * value.ndim, dtype=value.dtype)

        if changes := _SMALL.get(_name(op)):
            args, kwargs = (), dict(zip(_schema(op).defaults, args)) | kwargs
            kwargs |= {key: fit(kwargs[key]) for key, fit in changes.items() if key in kwargs}
            args = [kwargs.pop("self")] if "self" in kwargs else []

        def run(function: Any, numbers: bool) -> list[str]:
            small_args, small_kwargs = mapped(partial(small, numbers), (args, kwargs))
            return [
                dtype_name(each.dtype) for each in leaves(function(*small_args, **small_kwargs))
            ]

        if any(isinstance(each, TensorTracer) and each.node.host for each in leaves(args)):
            with suppress(RuntimeError):  # inside a decomposition, no overload may take a number
                return run(op.overloadpacket, numbers=True)
        try:
            return run(op, numbers=False)
        except RuntimeError as problem:
            raise Invalid(str(problem)) from None

    def _typed(self, node: Node, dtype: str) -> Node:
        """A float stays unrounded. A needless mark of its type would hide it from rewrites."""
        kind = dtypes.KINDS[dtype]
        if not node.host and node.kind is kind and self._trace.example(node.dtype) == dtype:
            return node
        node = build.convert(node, kind)
        if kind is Kind.INT and dtype != "int64":
            node = build.cast(node, meta.dtype(dtype))
        return as_array(node, dtype)

    def _write(self, target: TensorTracer, value: TensorTracer) -> Any:
        if value is target:  # such as dropout out of training
            return target
        if value.shape != target.shape or not torch.can_cast(value.dtype, target.dtype):
            raise Invalid(f"a result of {value.dtype}, {value.shape} does not fit its target")
        if target.is_view and len(self._open) > 1:
            raise Unsupported("it writes into a part of a tensor")
        node = self._typed(value.read(), dtype_name(target.dtype))
        if node.kind is Kind.REAL and self._trace.torch.detaches():  # autograd sees no change
            node = self._typed(build.surrogate(node, target.node), dtype_name(target.dtype))
        return target.write(node)

    def _drawn(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch draws into a real tensor, so that the numbers are those of the plain call."""
        trace, like = self._trace, args[0]
        rest = mapped(lambda v: v.item() if isinstance(v, TensorTracer) else v, args[1:])
        dropout = _name(op) == "dropout"
        if dropout and (not rest[1] or not rest[0]):
            return like
        if self.replaying:
            raise Unsupported("it has drawn already")
        if not trace.torch.draws_now():
            if not dropout:
                raise Unsupported("PyTorch cannot draw under vmap or torch.compile from here")
            kept = build.formula(
                "u >= p",
                u=build.uniform(trace.fresh_seed(), like.node.shape, 0),
                p=trace.lift(rest[0]),
            )
            scale = trace.lift(1 / (1 - rest[0]) if rest[0] < 1 else 0.0)
            node = build.formula("where(kept, x * scale, 0)", kept=kept, x=like.read(), scale=scale)
            return self._wrap(node, like.device)
        trace.fleeting = "it draws with PyTorch's generator; opgen's own random ops need not"
        real = op(torch.ones(like.shape, dtype=like.dtype, device=like.device), *rest, **kwargs)
        drawn = self._adopted(real)
        if dropout:
            return like * drawn
        return self._write(like, drawn) if _schema(op).is_mutable else drawn
