"""Takes every call of PyTorch that a traced function makes, on tracers and on real tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opgen.bridges.pytorch import private
from opgen.bridges.pytorch.checks import autocasts_on
from opgen.ir import build
from opgen.ir.node import Kind, Node, arrays, walk
from opgen.ir.structural import Role, role
from opgen.transforms.diagnostics import TraceError, refuse, users_line
from opgen.transforms.numpy_code.tracers import ArrayTracer, SizeTracer
from opgen.transforms.pytorch import pointwise
from opgen.transforms.pytorch.arguments import leaves, mapped
from opgen.transforms.pytorch.lowering import TorchLowering
from opgen.transforms.pytorch.real_tensors import RealTensors
from opgen.transforms.pytorch.tensors import Invalid, TensorTracer, Unsupported
from opgen.transforms.tracer import Recorder, Tracer, home_of

# What is the same in every call that a trace serves.
_FACTS = frozenset(
    {"dtype", "device", "ndim", "dim", "ndimension", "layout", "get_device", "result_type"}
    | {"is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized", "is_signed"}
    | {"is_floating_point", "is_complex", "element_size", "itemsize"}
)
_SIZES = frozenset({"shape", "size", "numel", "nelement", "__len__"})
_SUBSCRIPTS = ("__getitem__", "__setitem__")
_LAYOUT = frozenset({"is_contiguous", "stride", "storage_offset", "is_leaf"})
_CUSTOM = "a torch.autograd.Function's own backward is not traced: its forward is differentiated"


def ambient() -> Hashable:
    """The settings of this thread that change what PyTorch code does."""
    casts = private.may_autocast() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )
    modes = private.dispatch_modes(), private.transforming()
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return casts, modes, gradients, torch.get_default_dtype()


class _Size(tuple[Any, ...]):
    """A shape of traced sizes. The real `torch.Size` would ask each for its value."""

    __class__ = torch.Size  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return _Size(found) if isinstance(index, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


def _is_foreign(value: object) -> bool:
    """Whether it is a tracer of a number or of a NumPy array."""
    return isinstance(value, Tracer) and not isinstance(value, Tensor)


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _keeps_sizes(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is a call that needs no help from PyTorch, which takes only plain sizes."""
    if kwargs or len(args) < 2 or not isinstance(args[0], TensorTracer):
        return False
    return name in _SUBSCRIPTS or (name in ("view", "reshape") and type(args[1]) is not torch.dtype)


class Calls(TorchFunctionMode):
    def __init__(self, trace: Recorder) -> None:
        super().__init__()
        self._trace, self._lowering = trace, TorchLowering(trace)
        self.real = RealTensors(trace, self._replay)
        self.contiguous = False  # the function asks for that layout, so its results get it
        self._tracks = torch.is_grad_enabled()  # if not, no gradient will be asked for
        self._eager = not (private.dispatch_modes() or private.is_vmapping())
        self._in_function = not private.forward_grad_enabled()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.call(function, args, kwargs or {})

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = _name(function)
        if name in _SIZES and isinstance(args[0], Tracer):
            return self._size(name, *args, **kwargs)
        if name in _FACTS or name in _SIZES or (name == "type" and len(args) + len(kwargs) == 1):
            with private.no_torch_function():
                return function(*args, **kwargs)
        if name == "new_tensor":
            with private.no_torch_function():
                like = {"dtype": args[0].dtype, "device": args[0].device}
            return self.call(torch.tensor, args[1:], like | kwargs)
        given = leaves((args, kwargs))
        tensors = any(isinstance(each, Tensor) for each in given)
        if not (tensors and pointwise.is_arithmetic(name)) and any(map(_is_foreign, given)):
            settled = functools.partial(self._settled, tensors, _keeps_sizes(name, args, kwargs))
            args, kwargs = mapped(settled, (args, kwargs))
            given = leaves((args, kwargs))
        if not any(isinstance(each, Tracer) or self.real.written(each) for each in given):
            return self.real.run(name, function, args, kwargs)
        if name == "requires_grad" or name in _LAYOUT:
            return self._of_this_call(name, function, args, kwargs)
        try:
            return self._traced(name, function, args, kwargs)
        except (Invalid, TraceError):
            raise
        except (Unsupported, RuntimeError, TypeError) as problem:
            reason = str(problem).partition("\n")[0]
        advice = "do it outside the function, and pass the result in"
        refuse(f"`{name.strip('_')}` cannot be traced ({reason})", advice)

    def _settled(self, beside_tensors: bool, keeps_sizes: bool, value: Any) -> Any:
        """A size as an int. With no tensor to compute on, a float argument has to be known too."""
        if not _is_foreign(value) or (keeps_sizes and type(value) is SizeTracer):
            return value
        if value.node in self._trace.known and value.home is list:
            return self._trace.concretise(value.node)
        node = self._trace.as_number(value.read())
        if node.host and (node.kind is not Kind.REAL or not beside_tensors):
            return self._trace.pin(node)
        return value

    def _size(self, name: str, tensor: TensorTracer, dim: Any = None) -> Any:
        array = tensor.as_array()
        if name in ("shape", "size"):
            return _Size(array.shape) if dim is None else array.shape[dim]
        return len(array) if name == "__len__" else array.size

    def _of_this_call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Facts about a tensor that another call need not share."""
        self._trace.fleeting = f"it reads a tensor's `{name}`"
        tensor = self._as_tensor(home_of(args), args[0])
        with private.no_torch_function():
            if tensor.example is not None and not tensor.memory.writes:
                return function(tensor.example, *args[1:], **kwargs)
            if name == "requires_grad":
                return torch.is_grad_enabled() and any(map(self._is_tracked, _sources(tensor.node)))
            examples = (each for each in self._trace.examples.values() if isinstance(each, Tensor))
            is_sure = not any(role(each) is Role.VIEW for each in arrays([tensor.node])) and all(
                e.is_contiguous() for e in examples
            )
        if name != "is_contiguous":
            refuse(f"a traced result has no `{name}`", "ask for it outside the function")
        if not is_sure:
            self._trace.warnings[users_line()] = "a traced result has no layout, so this gives True"
        return True

    def _is_tracked(self, node: Node) -> bool:
        return node.op == "slot" or getattr(self._trace.examples.get(node), "requires_grad", False)

    def _as_tensor(self, device: Any, value: Any) -> Any:
        if isinstance(value, TensorTracer):
            return value
        if isinstance(value, Tensor):
            return self.real.stand_in(value)
        if isinstance(value, Tracer):
            node = value.read()
            if isinstance(value, ArrayTracer) and issubclass(value.stands_for(), np.generic):
                node = self._trace.as_number(node)
            on_host = node.host or isinstance(device, type)
            return TensorTracer(node, self._trace.level, torch.device("cpu") if on_host else device)
        return value

    def _traced(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.contiguous |= name == "contiguous" and not kwargs
        device = home_of(leaves((args, kwargs)))
        args, kwargs = mapped(functools.partial(self._as_tensor, device), (args, kwargs))
        lowering = self._lowering
        with self._undisturbed():
            if not _keeps_sizes(name, args, kwargs):
                result = lowering.composite(name, lambda: function(*args, **kwargs), (args, kwargs))
            elif name in _SUBSCRIPTS:
                result = lowering.subscript(*args)
            else:
                result = lowering.reshape(args[0], args[1:] if args[2:] else args[1])
        if result is NotImplemented:
            return result
        if not all(isinstance(each, Tensor) for each in leaves(result)):
            raise Unsupported("it gives no tensor")
        return result

    def _replay(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The traced form of a call that has run on real tensors, or None."""
        self._lowering.replaying = True
        try:
            return self._traced(name, function, args, kwargs)
        except Exception:  # whatever the reason, the real result is there to be used
            return None
        finally:
            self._lowering.replaying = False

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with private.no_torch_function():
            return self._lowering(op, args, kwargs)

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Lets operators reach the lowering whole, unseen by autograd and by other tracers."""
        with ExitStack() as stack:
            stack.enter_context(private.no_torch_function())
            if private.dispatch_modes():
                stack.enter_context(private.no_modes())
            stack.enter_context(private.no_transforms())
            stack.enter_context(private.below_views())
            yield

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """As under `torch.func.grad`, a `no_grad` counts only inside the function."""
        outer, self._tracks = self._tracks, True
        try:
            with torch.enable_grad():
                yield
        finally:
            self._tracks = outer

    def detaches(self) -> bool:
        """Whether the function has turned gradients off."""
        if torch.is_grad_enabled() or not self._tracks:
            return False
        if self._in_function or private.forward_grad_enabled() or torch.is_inference_mode_enabled():
            return True
        if _CUSTOM not in self._trace.warnings.values():
            self._trace.warnings[users_line()] = _CUSTOM
        return False

    def tensor(self, array: np.ndarray[Any, Any], device: torch.device) -> Tensor:
        with private.no_torch_function():
            return torch.tensor(array, device=device)

    def autocasts(self, device: torch.device) -> bool:
        return autocasts_on(device.type)

    def draws_now(self) -> bool:
        """Whether one real draw of PyTorch's can serve: it is neither batched nor compiled."""
        return not self._trace.mapping and self._eager

    def wrap(self, node: Node, device: Any) -> Tracer:
        node = build.stop_gradient(node) if self.detaches() else node
        kind = TensorTracer if self._trace.faithful else ArrayTracer
        return kind(node, self._trace.level, device)


def _sources(node: Node) -> list[Node]:
    """The floats through which a gradient could flow back."""

    def parents(each: Node) -> list[Node]:
        flows = each.kind >= Kind.REAL and each.op != "stop_gradient"
        return [arg for arg in each.args if flows and not arg.host]

    return walk([node], parents)
