"""What is known of Python's, NumPy's and PyTorch's own objects. Nothing else is taken on trust.

A pure object never changes, and what a call of it returns depends on its arguments alone. PyTorch's
tensor functions count as pure because the trace sees each call of them.
"""

from __future__ import annotations

import enum
import functools
import gc
import inspect
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, Generic

import numpy as np

from opgen.bridges.pytorch import private
from opgen.runtime.op import op_of

CONTAINERS = (OrderedDict, dict, list, tuple, set, frozenset, deque)
TALLIES = (list, dict, set, deque, Counter, defaultdict)  # adding to one changes nothing else
_SCALARS = frozenset({bool, int, float, complex, str, bytes, range, type(None), type(...)})
# Classes written in C whose instances hold nothing but their items and their attributes.
_TRANSPARENT = {
    *CONTAINERS,
    *_SCALARS,
    defaultdict,
    object,
    types.SimpleNamespace,
    types.ModuleType,
    Generic,
}
_BASES_OF_SCALARS = (np.generic, np.dtype, int, float, str, bytes, complex, range)
_SETTINGS = ("is_grad_enabled", "is_inference_mode_enabled", "get_default_dtype")
_DISPATCHER = type(np.sum)

_PURE_MODULES = frozenset(
    {"math", "cmath", "itertools", "_operator", "typing", "_abc", "ml_dtypes", "numpy.dtypes"}
    | {f"opgen.transforms.{name}" for name in ("api", "rules", "traced", "tracer")}
    | {"torch.functional", "torch.nn.functional", "torch.nn.parameter", "torch.autograd.grad_mode"}
    | {"torch.amp.autocast_mode", *private.PURE_MODULES}
)
_PURE_NAMES = {
    "builtins": """abs all any bin bool bytes callable chr classmethod complex dict divmod ellipsis
        enumerate filter float format frozenset function hash int isinstance issubclass iter len
        list map max method min module next NoneType object ord pow print property range repr
        reversed round set slice sorted staticmethod str sum super tuple type zip""",
    "operator": "itemgetter",
    "_functools": "reduce",
    "functools": "partial",
    "collections": "OrderedDict defaultdict deque",
    "types": "GenericAlias SimpleNamespace",
    "_warnings": "warn",
    "opgen.runtime.each": "each",
    "numpy": """arange array asanyarray asarray ascontiguousarray dtype errstate eye finfo full
        iinfo isscalar issubdtype ndarray ones promote_types zeros""",
    "torch": """Size Tensor device dtype finfo get_autocast_dtype iinfo is_autocast_enabled
        is_tensor""",
    **private.PURE_NAMES,
    # What these two keep is in `namespaces_of`.
    "torch.nn.modules.module": "Module.__getattr__ Module.__setattr__",
}
_PURE = frozenset((home, name) for home, names in _PURE_NAMES.items() for name in names.split())
# The classes of immutable values, and of descriptors that only read their instance.
_CONSTANT = frozenset(
    {
        ("builtins", name)
        for name in ("NotImplementedType", "member_descriptor", "getset_descriptor")
    }
    | {("types", "GenericAlias"), ("types", "UnionType"), ("typing", "Union"), ("re", "Pattern")}
    | {("collections", "_tuplegetter"), ("_collections", "_tuplegetter"), ("_abc", "_abc_data")}
    | {("torch", name) for name in ("Size", "dtype", "device", "layout", "memory_format", "finfo")}
    | {("numpy", "finfo"), ("numpy", "iinfo")}
)
# Classes whose instances only pass calls on to these attributes.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    getattr(enum, "property", types.DynamicClassAttribute): ("fget",),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_VIEWS = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))
_C_MEMBERS = (
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
)


def _torch_class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def is_scalar(value: object) -> bool:
    kind = type(value)
    return kind in _SCALARS or (issubclass(kind, (np.generic, np.dtype)) and kind is not np.void)


def scalar_in(value: Any) -> object:
    """Equal only for scalars that nothing tells apart, unlike 0.0 and -0.0. None for the rest."""
    kind = type(value)
    if not issubclass(kind, _BASES_OF_SCALARS):
        return None
    if issubclass(kind, np.generic):
        return value.dtype, value.tobytes()
    if kind in (int, str, bool):
        return value
    base: Any = next(each for each in _BASES_OF_SCALARS if issubclass(kind, each))
    return value if base is np.dtype else hex(value) if base is int else base.__repr__(value)


def is_setting(value: Any) -> bool:
    """A function of no arguments that only reads one of PyTorch's settings."""
    torch = sys.modules.get("torch")
    named = type(value) is types.BuiltinFunctionType and value.__name__ in _SETTINGS
    return named and value is getattr(torch, value.__name__, None)


def is_tensor(value: object) -> bool:
    return issubclass(type(value), _torch_class("torch", "Tensor"))


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__")


def is_pure(value: Any) -> bool:
    kind = type(value)
    if kind is np.ufunc:
        return any("O" not in each for each in value.types)  # else it wraps a Python function
    if kind is _DISPATCHER or (kind.__module__, kind.__qualname__) in _CONSTANT:
        return True
    if kind in _C_MEMBERS:
        return is_pure(value.__objclass__)
    if kind is types.FunctionType:  # `functools.wraps` may have given it another's names
        home, name = value.__globals__.get("__name__"), value.__qualname__
        if home and home.startswith("numpy.") and getattr(np, name, None) is value:
            home = "numpy"
    elif kind is types.BuiltinFunctionType or issubclass(kind, type):
        home, name = value.__module__, value.__qualname__
        if name.startswith("_VariableFunctionsClass."):
            return True
        name = name.rpartition(".")[2]
        if kind is type and issubclass(value, np.generic | BaseException):
            return not is_written_in_python(value)
    else:
        return is_op(value)
    return home in _PURE_MODULES or (home, name) in _PURE or is_op(value)


def is_op(value: Any) -> bool:
    return "_opgen" in attributes_of(value) and op_of(value) is not None


def hands_over(function: Any, beside_a_tracer: bool) -> bool:
    """Whether a call of `function` gives its arrays to the trace unread, and returns tracers."""
    dispatches = type(function) in (np.ufunc, _DISPATCHER) and beside_a_tracer
    return function not in (np.ndim, np.shape, np.size) if dispatches else is_op(function)


def is_written_in_python(kind: type) -> bool:
    heap, immutable = kind.__flags__ & 1 << 9, kind.__flags__ & 1 << 8
    return (
        bool(heap and not immutable)
        and getattr(vars(kind).get("__new__"), "__self__", None) is not kind
        and not any(type(m) in _C_MEMBERS and m.__objclass__ is kind for m in vars(kind).values())
    )


def is_transparent(kind: type) -> bool:
    """Whether all the state of an instance can be seen from Python."""
    return all(base in _TRANSPARENT or is_written_in_python(base) for base in kind.__mro__)


def attributes_of(value: object) -> Any:
    """`vars(value)`, without running any of its code."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def parts_of(value: Any) -> list[Any] | None:
    """All that a wrapper or a view leads to. None for anything else."""
    kind = type(value)
    if kind in _WRAPPERS:
        return [getattr(value, name) for name in _WRAPPERS[kind]]
    if issubclass(kind, property):
        return [kind, value.fget, value.fset, value.fdel]
    if kind in _VIEWS:
        return gc.get_referents(value)
    if kind is types.BuiltinFunctionType and not value.__module__:  # a bound method
        return [value.__name__, value.__self__]
    if kind.__module__ == "opgen.transforms.traced":
        return [value._body, value._backend]
    if kind is _torch_class(*private.OPERATOR_CLASS) and "_opgen_source" in vars(value):
        return [value._opgen_source]
    return None


def slots_of(kind: type) -> list[Any]:
    bases = (base for base in kind.__mro__ if base is defaultdict or "__slots__" in vars(base))
    return [
        m for base in bases for m in vars(base).values() if type(m) is types.MemberDescriptorType
    ]


def described(label: str, value: Any) -> str:
    kind = type(value)
    if inspect.isroutine(value) or issubclass(kind, type):
        return f"`{value.__module__}.{value.__name__}`".replace("builtins.", "")
    return f"{f'`{label}`, ' * bool(label)}an object of type {kind.__name__}"
