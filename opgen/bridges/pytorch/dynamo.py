"""What Dynamo, the tracer of torch.compile, finds in an op's place. Dynamo itself imports this.

A call becomes one node of Dynamo's graph, which names what it calls by a digest. AOTAutograd keys
its disk cache by that graph, and then runs the node on fake tensors like any other call.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgen.bridges.pytorch import private, rules, shapes, tensors  # noqa: F401 (it has operators)
from opgen.bridges.pytorch.operators import composite
from opgen.codegen.code import generator_digest
from opgen.runtime import stored
from opgen.runtime.function import Function

# Calls a function while Dynamo traces, with its state at hand. Anywhere else it does nothing.
comptime = private.comptime

_MOST_OBJECTS = 4  # at one place in a function, before compiling it for each seems in vain
_INPUTS = "opgen_inputs_"  # how the names of the lists of `Frame.add_inputs` start

_callables: dict[str, Callable[..., Any]] = {}


def _invoke(key: str, /, *args: Any, **kwargs: Any) -> Any:
    if not private.dispatch_modes():
        _refuse_hidden_tangents([*args, *kwargs.values()])
    return _callables[key](*args, **kwargs)


_INVOKE = composite("invoke", _invoke)


def _is_added_input(source: Any) -> bool:
    return getattr(getattr(source, "base", None), "global_name", "").startswith(_INPUTS)


private.guard_aliases(_is_added_input)


def _refuse_hidden_tangents(values: list[Any]) -> None:
    """A graph that Dynamo runs as it is enters forward mode unseen, and tangents would be lost."""
    if private.forward_level() >= 0 or private.transforming():
        return
    for value in values:
        if type(value) is Tensor and private.unpack_dual(value, 0)[1] is not None:
            raise RuntimeError(
                'opgen cannot follow forward_ad under torch.compile(backend="eager"); '
                "use another backend, or torch.func.jvp"
            )


def fake(proxy: Proxy) -> Any:
    """The fake tensor or the symbol of a value in Dynamo's graph."""
    return proxy.node.meta["example_value"]


def _guard_if_fixed(size: Any, builder: Any, guard: Any) -> None:
    """Dynamo calls this once the backward is traced too, which may have fixed more sizes."""
    if statically_known_true(size == shapes.example(size)):
        builder.EQUALS_MATCH(guard)


class Frame:
    """A function that Dynamo is in the middle of. Its values are Dynamo's variables."""

    def __init__(self, context: Any) -> None:
        self.translator = private.translator_of(context)
        self.locals, self.output = self.translator.symbolic_locals, self.translator.output
        root = self.output.root_tx
        self.may_break = not (root.one_graph or root.error_on_graph_break or root.export)

    def leave_out(self, why: str) -> NoReturn:
        """A graph break: the call runs uncompiled, or under `fullgraph=True` is an error."""
        raise private.graph_break(gb_type="opgen", context="", explanation=why, hints=[])

    def identity(self, variable: Any) -> Any:
        """The object itself, to which this ties the compiled code."""
        variable = variable.realize()
        if variable.source is None:
            self.leave_out("an op or a transform must be made outside the compiled function")
        try:
            value = variable.fn if hasattr(variable, "get_function") else variable.value
        except (AttributeError, NotImplementedError):
            self.leave_out("a list, tuple or dict holds something that is no tensor or number")
        if self.may_break:
            seen = self.output.frame_state.setdefault(f"opgen {variable.source}", set())
            seen.add(id(value))
            if len(seen) > _MOST_OBJECTS:
                self.leave_out(f"{value!r} is one of many objects that have been here")
        private.install_guard(variable.source.make_guard(private.guards.ID_MATCH))
        return value

    def has_tensors(self) -> bool:
        """Among `args` and `kwargs`. In the graph, NumPy's arrays look like tensors too."""
        found: list[Any] = []
        private.variable.visit(found.append, [self.locals["args"], self.locals["kwargs"]])
        return any(
            isinstance(each, private.tensor_variable) and each.python_type() is not np.ndarray
            for each in found
        )

    def has_written_numpy(self) -> bool:
        """Whether the graph so far writes to a NumPy array that it is given."""
        inputs = self.output.input_source_to_var.values()
        arrays = (each for each in inputs if each.python_type() is np.ndarray)
        return any(private.version_of(fake(each.as_proxy())) for each in arrays)

    def add_inputs(self, function: Function, inputs: list[Tensor]) -> list[Any]:
        """Compiled code will read them from this very list. Its name goes into the caches' keys."""
        stem = _INPUTS + stored.digest(stored.text_of(function))
        names = (f"{stem}_{number}" for number in itertools.count())
        name = next(each for each in names if each not in self.output.global_scope)
        self.output.install_global_unsafe(name, inputs)
        item = partial(private.sources.GetItemSource, private.sources.GlobalSource(name))
        return [private.builder(self.translator, item(at))(each) for at, each in enumerate(inputs)]

    def _guard_whole_shapes(self) -> None:
        """Dynamo guards a DTensor's fixed sizes only through its shard, which may be the same for
        another whole. The code of a sharded call holds the whole length, and where shards start.
        """
        kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        guarded = vars(self.output).setdefault("opgen_guarded", set())
        for source, variable in list(self.output.input_source_to_var.items()) if kind else ():
            if source not in guarded and variable.python_type() is kind:
                guarded.add(source)
                shape = private.sources.AttrSource(source, "shape")
                for axis, size in enumerate(fake(variable.as_proxy()).shape):
                    place = private.sources.GetItemSource(shape, axis)
                    private.install_guard(place.make_guard(partial(_guard_if_fixed, size)))

    def add_call(
        self, function: Function, detail: object, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """`function` and `detail` must say all that `call` does, in any process."""
        needed = [isinstance(a, Proxy) and getattr(fake(a), "requires_grad", False) for a in args]
        if self.may_break and torch.is_grad_enabled() and any(needed):
            plan = rules.plan_backward(function, [*needed, *[False] * len(function.parameters)])
            if isinstance(plan, Exception):  # which AOTAutograd would raise with no backward run
                self.leave_out(str(plan))
        identity = stored.text_of(function), detail, generator_digest("cpu")
        key = f"{stored.label(function.name)}_{stored.digest(identity)}"
        _callables.setdefault(key, call)
        self._guard_whole_shapes()
        proxy = self.output.create_proxy("call_function", _INVOKE, (key, *args), kwargs)
        return private.wrap_proxy(self.output.current_tx, proxy)


def _target(op: Any, direction: str, listed: bool) -> Callable[..., Any]:
    if listed:
        each: Callable[..., Any] = op.published[direction == "backward"].each
        return each
    return lambda *args: getattr(op, direction).entry.call(*args)


def _operand(variable: Any) -> Any:
    """`dynamic=True` would make a symbol of a default such as `eps`, at a cost to each call."""
    unread = not variable.is_realized() and variable.peek_type() is float
    if unread and type(variable.source) is private.sources.DefaultsSource:
        private.install_guard(variable.source.make_guard(private.guards.CONSTANT_MATCH))
        return variable.peek_value()
    return variable.as_proxy()


def _add_op(context: Any) -> None:
    frame = Frame(context)
    direction, listed = (
        frame.locals[name].as_python_constant() for name in ("direction", "listed")
    )
    try:
        args = [_operand(each) for each in frame.locals["args"].items]
        kwargs = frame.locals["kwargs"].as_proxy()
    except NotImplementedError:
        frame.leave_out("an op is given something that is no tensor, number or string")
    if not frame.has_tensors():
        frame.leave_out("an op is called on no tensor")
    op = frame.identity(frame.locals["op"])
    detail, call = (op.operation, listed), _target(op, direction, listed)
    frame.locals["results"] = frame.add_call(getattr(op, direction), detail, call, args, kwargs)


@private.disable_dynamo  # type: ignore[untyped-decorator]
def _uncompiled(op: Any, direction: str, listed: bool, args: Any, kwargs: Any) -> Any:
    return _target(op, direction, listed)(*args, **kwargs)


def call_op(op: Any, direction: str, listed: bool, args: Any, kwargs: Any) -> Any:
    """A call of a function's `entry`, or if `listed` one of `op.each`."""
    results = ...
    comptime(_add_op)
    return _uncompiled(op, direction, listed, args, kwargs) if results is ... else results
