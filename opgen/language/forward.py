"""An op's forward formula as nodes, from its parameters to its stored outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from opgen.ir import build, derive, dtypes, meta
from opgen.ir.meta import ABSENT
from opgen.ir.node import Kind, Node
from opgen.language import arithmetic, conditions, syntax
from opgen.language.definition import ATTRIBUTE_KINDS, Definition, Input
from opgen.language.lowering import Lowering
from opgen.language.parameters import constant
from opgen.language.scope import Callee, Scope
from opgen.language.source import Place, error
from opgen.language.spelling import suggest
from opgen.language.values import axes_value


class Forward:
    """`respelt` names the attributes that another one `sets`, which a call may leave as None."""

    def __init__(
        self, definition: Definition, callees: Mapping[str, Callee], respelt: Collection[str]
    ) -> None:
        self.definition = definition
        self.inputs = {
            each.name: build.array_input(each.name, each.kind, each.default is None)
            for each in definition.inputs
        }
        self.attrs = {
            each.name: meta.attribute(
                each.name,
                ATTRIBUTE_KINDS[each.type],
                each.default is None or each.name in respelt or each.type == "axes",
            )
            for each in definition.attrs
        }
        first = next(iter(self.inputs.values()))
        self.scope = scope = Scope(self.inputs | self.attrs, callees, first.shape)
        scope.choices = {self.attrs[each.name]: each.choices for each in definition.attrs}
        conditions.apply_sets(definition, scope)

        # Each input as the formula sees it, which differs where it has `along`.
        self.laid = {each.name: self._laid(each) for each in definition.inputs}
        for each, node in zip(definition.inputs, self.laid.values()):
            scope.values[each.name] = node if each.differentiable else build.stop_gradient(node)
        scope.draw_shape = meta.broadcast_shapes(node.shape for node in self.laid.values())
        conditions.apply_require(definition, scope)

        Lowering(syntax.parse(definition.forward), scope).run()
        self.values = [self._output(each.name, each.place) for each in definition.outputs]
        self.stored = [
            self._stored(value, each.dtype) for value, each in zip(self.values, definition.outputs)
        ]

    def _laid(self, each: Input) -> Node:
        node = self.inputs[each.name]
        if each.along is None:
            return node
        if isinstance(each.along, str):
            axes = axes_value(self.scope.values[each.along])
        else:
            axes = constant(each.along, Kind.AXES)
        first = next(iter(self.inputs.values()))
        node = build.rearrange(
            node, meta.host("along_order", Kind.ORDER, axes, first.shape, node.shape)
        )
        self.scope.names[node] = each.name
        return node

    def _output(self, name: str, place: Place) -> Node:
        scope = self.scope
        value = scope.values.get(name)
        if value is None:
            some = " on every branch" if name in scope.partial else ""
            assigned = [known for known in scope.values if known not in scope.fixed]
            hint = f"add `{name} = ...` to `forward`"
            if not some and (close := suggest(name, assigned)):
                hint += f"; or, for the output's name, {close}"
            raise error(place, f"the output `{name}` is not assigned{some}", hint)
        if not isinstance(value, Node) or not value.kind.numeric or value is ABSENT:
            hint = (
                "assign an array or a number" if isinstance(value, Node) else "unpack: a, b = ..."
            )
            raise error(place, f"the output `{name}` is not one array", hint)
        return value

    def _stored(self, value: Node, declared: str | None) -> Node:
        """An output, in the kind and with the dtype that it is stored in."""
        promoted = derive.float_dtype(self.inputs.values())
        if declared in self.inputs:
            kind, dtype = self.inputs[declared].kind, self.inputs[declared].dtype
        elif declared is not None:
            kind, dtype = dtypes.KINDS[declared], meta.dtype(declared)
        elif value in self.scope.declared:
            kind, dtype = value.kind, value.dtype
        elif value.kind is Kind.REAL:
            kind, dtype = value.kind, promoted
        else:
            kind, dtype = value.kind, meta.dtype("int64" if value.kind is Kind.INT else "bool")
        if kind is Kind.REAL:
            dtype = meta.dtype_or(dtype, promoted)
            value = build.convert(value, kind)
            # These are rounded on store only, so not inside a fused graph.
            if declared not in dtypes.ALL_FLOATS or declared in self.inputs:
                return build.typed(value, dtype)
        return build.typed(arithmetic.store_as(value, kind, dtype), dtype)
