"""The one file that names PyTorch's private interfaces. Importing it does not import PyTorch.

Write `private.NAME` where the name is used. The first use binds it, and from then on it is an
ordinary attribute of this module. If this PyTorch lacks it, a slower route through public
interfaces serves instead. Where there is none, that use raises, and other features still work.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from operator import getitem, or_
from typing import Any, NamedTuple

# Names that are only compared. DYNAMO is in `sys.modules` once anything can be compiling.
DYNAMO = "torch._dynamo"
OPERATOR_CLASS = "torch._ops", "OpOverload"
MODULE_TABLES = "_parameters", "_buffers", "_modules"
PURE_MODULES = frozenset({"torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._tensor"})
PURE_NAMES = {"torch._C": "TensorBase _log_api_usage_once _get_tracing_state"}

# C++ names: of `THPVariable_Wrap(at::TensorBase&&)`, and of `raw_local_dispatch_key_set` in c10.
WRAP_SYMBOL = "_Z16THPVariable_WrapON2at10TensorBaseE"
THREAD_KEYS_SYMBOL = "_ZN3c104impl26raw_local_dispatch_key_setE"

_CALLING = "calling through C"
_BUILDER = "torch._dynamo.variables.builder"
_INSPECTORS = "torch._dynamo.eval_frame", "torch._export.non_strict_utils"
_TRACING = "tracing a function on tensors"
_COMPILING = "running under torch.compile, torch.export or a tensor subclass"


class _Name(NamedTuple):
    source: str | Callable[[], Any]  # "module:attribute", or a function that builds on such names
    public: str = ""  # the same for what serves in its place; by default in fallbacks.py
    needed_for: str = ""  # the feature that is lost, if nothing can


def _look_up(path: str) -> Any:
    module, _, attributes = path.rpartition(":")
    found = import_module(module or "opgen.bridges.pytorch.fallbacks")
    return reduce(getattr, attributes.split("."), found)


def _keys(*names: str) -> int:
    key, keys = _look_up("torch._C:DispatchKey"), _look_up("torch._C:DispatchKeySet")
    return int(reduce(or_, (keys(getattr(key, name)) for name in names)).raw_repr())


def _plain_keys() -> list[int]:
    """The dispatch keys of a tensor on each device, made in inference mode and outside it."""
    return [
        _keys(device, f"Autocast{device}", *tracking)
        for device in ("CPU", "CUDA")
        for tracking in ((), ("ADInplaceOrView", f"Autograd{device}"))
    ]


def _is_plain() -> Callable[[Any], bool]:
    keys_of, plain = _look_up("torch._C:_dispatch_keys"), set(_plain_keys())
    types = _look_up("torch:Tensor"), _look_up("torch.nn:Parameter")
    return lambda tensor: type(tensor) in types and keys_of(tensor).raw_repr() in plain


def _variable(module: str, name: str) -> Callable[[], Any]:
    _look_up(f"{module}:{name}")
    return partial(getitem, vars(sys.modules[module]), name)


def _is_vmapping() -> Callable[[], bool]:
    stack = _look_up("torch._C._functorch:get_interpreter_stack")
    vmap = _look_up("torch._C._functorch:TransformType.Vmap")
    return lambda: any(each.key() == vmap for each in stack() or ())


_NAMES = {
    # Eager calls and autograd.
    "is_plain": _Name(_is_plain, "is_plain"),
    "transforming": _Name("torch._C:_are_functorch_transforms_active", "transforming"),
    "dispatch_modes": _Name("torch._C:_len_torch_dispatch_stack", "dispatch_modes"),
    "forward_level": _Name(  # negative outside forward mode
        partial(_variable, "torch.autograd.forward_ad", "_current_level"), "forward_level"
    ),
    "profiling": _Name(
        partial(_variable, "torch.autograd.profiler", "_is_profiler_enabled"), "profiling"
    ),
    "profiled": _Name("torch._C._profiler:_RecordFunctionFast", "torch.profiler:record_function"),
    "bump_versions": _Name("torch._C:_increment_version", "torch.autograd.graph:increment_version"),
    "unpack_dual": _Name("torch:_unpack_dual", "unpack_dual"),
    "may_autocast": _Name("torch._C:_is_any_autocast_enabled", "may_autocast"),
    "jit_tracing": _Name("torch._C:_get_tracing_state", "torch.jit:is_tracing"),
    "current_stream": _Name("torch._C:_cuda_getCurrentRawStream", "current_stream"),
    "no_transforms": _Name("torch._C:_DisableFuncTorch", "no_transforms"),
    "saving_hooks": _Name("torch._C:_autograd._top_saved_tensors_default_hooks", "saving_hooks"),
    "unwrap_dead": _Name("torch._functorch.utils:unwrap_dead_wrappers", "unwrap_dead"),
    # Unlike the public one, it imports Dynamo only when the function is called.
    "disable_dynamo": _Name("torch._compile:_disable_dynamo", "torch.compiler:disable"),
    # The C dispatcher. Without these, calls go through Python.
    "library": _Name("torch._C:__file__", needed_for=_CALLING),  # its symbols and those of libtorch
    "dispatch_keys": _Name("torch._C:_dispatch_keys", needed_for=_CALLING),
    "plain_keys": _Name(_plain_keys, needed_for=_CALLING),
    "inference_key": _Name(partial(_keys, "ADInplaceOrView"), needed_for=_CALLING),
    # None unless Dynamo evaluates this thread's frames. `object()` says that it may.
    "frame_callback": _Name(
        "torch._C:_dynamo.eval_frame.get_eval_frame_callback", "builtins:object"
    ),
    # DTensors. `bool()` is False, so without it a plain tensor among them is always refused.
    "replicating": _Name("torch._C:_get_dtensor_allow_implicit_replication", "builtins:bool"),
    # Operators and compiled code.
    "below_autograd": _Name("torch._C:_AutoDispatchBelowAutograd", needed_for=_COMPILING),
    "no_modes": _Name("torch.utils._python_dispatch:_disable_current_modes", needed_for=_COMPILING),
    "comptime": _Name("torch._dynamo.comptime:comptime", needed_for=_COMPILING),
    "graph_break": _Name("torch._dynamo.exc:unimplemented", needed_for=_COMPILING),
    "sources": _Name("torch._dynamo:source", needed_for=_COMPILING),
    "guards": _Name("torch._dynamo.guards:GuardBuilder", needed_for=_COMPILING),
    "install_guard": _Name("torch._dynamo.guards:install_guard", needed_for=_COMPILING),
    "variable": _Name("torch._dynamo.variables:VariableTracker", needed_for=_COMPILING),
    "tensor_variable": _Name("torch._dynamo.variables:TensorVariable", needed_for=_COMPILING),
    "builder": _Name(f"{_BUILDER}:VariableBuilder", needed_for=_COMPILING),
    "builders_by_id": _Name(f"{_BUILDER}:VariableBuilder._id_dispatch", needed_for=_COMPILING),
    "alias_guard": _Name(f"{_BUILDER}:make_dupe_guard", needed_for=_COMPILING),
    "sourceless": _Name(f"{_BUILDER}:SourcelessBuilder", needed_for=_COMPILING),
    "wrap_proxy": _Name(f"{_BUILDER}:wrap_fx_proxy", needed_for=_COMPILING),
    # Tracing.
    "no_torch_function": _Name("torch._C:DisableTorchFunction", needed_for=_TRACING),
    "no_subclass_function": _Name("torch._C:DisableTorchFunctionSubclass", needed_for=_TRACING),
    "no_autocast": _Name("torch._C:_DisableAutocast", needed_for=_TRACING),
    "below_views": _Name("torch._C:_AutoDispatchBelowADInplaceOrView", needed_for=_TRACING),
    "forward_grad_enabled": _Name("torch._C:_is_fwd_grad_enabled", needed_for=_TRACING),
    "is_vmapping": _Name(_is_vmapping, needed_for=_TRACING),
    "wrapper_subclass": _Name("torch:Tensor._make_wrapper_subclass", needed_for=_TRACING),
    "decompositions": _Name("torch._decomp:decomposition_table", needed_for=_TRACING),
    "OperatorPacket": _Name("torch._ops:OpOverloadPacket", needed_for=_TRACING),
}


def _missing(what: object, feature: str) -> RuntimeError:
    version = sys.modules["torch"].__version__
    return RuntimeError(
        f"{feature} needs a private interface that torch {version} lacks ({what}); "
        "upgrade opgen, or use a version of torch that it is tested with"
    )


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    source, public, needed_for = _NAMES[name]
    try:
        found = _look_up(source) if isinstance(source, str) else source()
    except (AttributeError, ImportError) as problem:
        if not public:
            raise _missing(problem, needed_for) from problem
        found = _look_up(public)
    globals()[name] = found
    return found


def _attribute(name: str, feature: str, owner: object) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as problem:
        raise _missing(problem, feature) from problem


schema_of = partial(_attribute, "_schema", _TRACING)
base_of = partial(_attribute, "_base", _TRACING)
version_of = partial(_attribute, "_version", _COMPILING)
address_of = partial(_attribute, "_cdata", _CALLING)
storage_identity = partial(_attribute, "_cdata", _TRACING)


def bypass_dispatcher(packet: Any, body: Callable[..., Any]) -> None:
    """Makes calls of an operator go straight to `body`, with their arguments as they are."""
    for each in (packet, packet.default):
        _attribute("_op", _COMPILING, each)
        each._op = body


def call_backward_directly(function: Any) -> None:
    """Spares an autograd function's nodes their search for its `backward` on each call."""
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward


def translator_of(context: Any) -> Any:
    """Dynamo's state, from what `comptime` passes."""
    name = "_i_will_not_complain_if_bc_breaks_InstructionTranslator"
    return _attribute(name, _COMPILING, context)()


def add_guard(builder: Any, guard: Any, holds: Callable[[Any], bool], reason: str) -> None:
    """It is tested before any guard on a value."""
    add = partial(builder.guard_manager.root.add_lambda_guard, holds, [reason])
    try:
        add(guard.user_stack)
    except TypeError:  # torch 2.10 takes no stack
        add()


def guard_aliases(is_ours: Callable[[Any], bool]) -> None:
    """Dynamo makes one input of a tensor that it meets twice, but does not guard on that if one
    source is global and the other local. This makes it do so where either source is ours."""
    usual, same = __getattr__("alias_guard"), __getattr__("guards").DUPLICATE_INPUT

    def guard(source: Any, first: Any) -> Any:
        ours = first and first != source and (is_ours(source) or is_ours(first))
        return partial(same, source_b=first) if ours else usual(source, first)

    vars(sys.modules[_BUILDER])["make_dupe_guard"] = guard


def break_graph(why: str) -> None:
    """Under torch.compile, a graph break that names its cause. Anywhere else, nothing."""
    if DYNAMO in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        sys.modules[DYNAMO].graph_break(msg=why)


def is_inspecting_forward() -> bool:
    """Whether the caller's caller is torch.compile or torch.export, which read a method's code."""
    caller = sys._getframe(1).f_back
    return bool(caller and caller.f_globals.get("__name__") in _INSPECTORS)


class MethodLike(type):
    """The type of a class with a `__get__`. The Dynamo of torch 2.10 and 2.11 would run that even
    for an object that an instance holds, and fail. It leaves alone one that is written in C."""

    def __getattribute__(cls, name: str) -> Any:
        caller = sys._getframe(1)
        if name == "__get__" and "subobj_from_class" in caller.f_code.co_varnames:
            found = caller.f_locals
            if found.get("subobj_from_class") is not found.get("subobj"):
                return staticmethod.__get__
        return super().__getattribute__(name)
