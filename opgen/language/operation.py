"""A definition turned into graphs: its forward, its gradient, and itself inlined in a caller."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from hashlib import blake2b

from opgen.ir import build, derive, dtypes, meta
from opgen.ir.build import FormulaError
from opgen.ir.differentiate import NotDifferentiable, gradients
from opgen.ir.graph import Check, Graph, Output, Pullback
from opgen.ir.meta import ABSENT, TRUE, const
from opgen.ir.node import Kind, Node, arrays
from opgen.ir.rewrite import Rewriter
from opgen.language import conditions, functions, syntax
from opgen.language.definition import ATTRIBUTE_KINDS, REQUIRED, Attribute, Definition, Input
from opgen.language.functions import Value
from opgen.language.lowering import DRAWS, Lowering, Scope, summed
from opgen.language.source import Item, error, suggest

SEED = meta.attribute("seed", Kind.SEED)
_LIVE = "the cotangents' mask"


def constant(value: object, kind: Kind) -> Node:
    """The node for an attribute's or a scalar input's value."""
    if value is None:
        return ABSENT
    if isinstance(value, int | float):
        return const(value) if kind is Kind.AXES else build.convert(const(value), kind)
    return meta.literal(value, kind)


def signature(declared: Sequence[Input | Attribute]) -> inspect.Signature:
    """In declared order. A required parameter after a defaulted one is keyword-only."""
    parameters, defaulted = [], False
    for each in declared:
        required = each.default is REQUIRED
        keyword_only = bool(getattr(each, "sets", None)) or (required and defaulted)
        defaulted |= not required and not keyword_only
        parameters.append(
            inspect.Parameter(
                each.name,
                inspect.Parameter.KEYWORD_ONLY
                if keyword_only
                else inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if required else each.default,
            )
        )
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


class Operation:
    """`callees` holds at least the ops that the definition's formulas call."""

    def __init__(self, definition: Definition, callees: Mapping[str, Operation]) -> None:
        self.definition, self.callees, self.name = definition, callees, definition.name
        self.respelt = conditions.respelt(definition)
        self.inputs = {
            each.name: build.array_input(each.name, each.kind, each.default is None)
            for each in definition.inputs
        }
        self.attrs = {
            each.name: meta.attribute(
                each.name,
                ATTRIBUTE_KINDS[each.type],
                each.default is None or each.name in self.respelt or each.type == "axes",
            )
            for each in definition.attrs
        }
        self._scope = scope = self._entry_scope()
        Lowering(syntax.parse(definition.forward), scope).run()
        self._values = [self._output(output.name, output.place) for output in definition.outputs]
        self._stored = [self._store(at) for at in range(len(self._values))]
        self.draws = scope.draws
        self.differentiable = (
            definition.has_gradient
            and any(each.differentiable for each in definition.inputs)
            and any(value.kind is Kind.REAL for value in self._stored)
        )
        if definition.backward and not self.differentiable:
            cause = "a `backward` needs a differentiable input and a float output"
            raise error(definition.backward.key, cause, "remove it")
        self.forward = self._forward_graph()

    @cached_property
    def _digest(self) -> str:
        called = [self.callees[name] for name in sorted(self.called)]
        return blake2b(
            ascii((self.definition.plain(), called)).encode(), digest_size=16
        ).hexdigest()

    def __repr__(self) -> str:
        return f"<op {self.name} {self._digest}>"

    @cached_property
    def called(self) -> list[str]:
        """The ops that it calls directly."""
        return [name for name in conditions.calls(self.definition) if name in self.callees]

    @cached_property
    def signature(self) -> inspect.Signature:
        declared: list[Input | Attribute] = [*self.definition.inputs, *self.definition.attrs]
        optional = [
            each._replace(default=None)
            if each.default is REQUIRED and each.name in self.respelt
            else each
            for each in declared
        ]
        return signature(optional)

    def _entry_scope(self) -> Scope:
        definition = self.definition
        scope = Scope(
            {**self.inputs, **self.attrs},
            self.callees,
            SEED,
            self.inputs[definition.inputs[0].name].shape,
        )
        scope.choices = {self.attrs[each.name]: each.choices for each in definition.attrs}
        conditions.apply_sets(definition, scope)
        first = scope.draw_shape
        self._laid: dict[str, Node] = {}
        for each in definition.inputs:
            node = self.inputs[each.name]
            if each.along is not None:
                axes = (
                    functions.axes_value(scope.values[each.along])
                    if isinstance(each.along, str)
                    else constant(each.along, Kind.AXES)
                )
                order = meta.host("along_order", Kind.ORDER, axes, first, node.shape)
                node = build.rearrange(node, order)
                scope.names[node] = each.name
            self._laid[each.name] = node
            scope.values[each.name] = node if each.differentiable else build.stop_gradient(node)
        scope.draw_shape = meta.broadcast_shapes(node.shape for node in self._laid.values())
        conditions.apply_require(definition, scope)
        return scope

    def _output(self, name: str, place: syntax.Place) -> Node:
        scope = self._scope
        value = scope.values.get(name)
        if value is None:
            some = " on every branch" if name in scope.partial else ""
            assigned = [known for known in scope.values if known not in scope.fixed]
            hint = f"add `{name} = ...` to `forward`"
            if not some and (close := suggest(name, assigned)):
                hint += f"; or, for the output's name, {close}"
            raise error(place, f"the output `{name}` is not assigned{some}", hint)
        if not isinstance(value, Node) or not value.kind.numeric or value is ABSENT:
            raise error(place, f"the output `{name}` is not one array", "unpack with `a, b = ...`")
        return value

    def _store(self, at: int) -> Node:
        """An output, in the kind and with the dtype that it is stored in."""
        value, declared = self._values[at], self.definition.outputs[at].dtype
        promoted = derive.float_dtype(self.inputs.values())
        if declared in self.inputs:
            kind, dtype = self.inputs[declared].kind, self.inputs[declared].dtype
        elif declared is not None:
            kind, dtype = dtypes.KINDS[declared], meta.dtype(declared)
        elif value in self._scope.declared or (value.kind is not Kind.REAL and not value.host):
            kind, dtype = value.kind, value.dtype
        elif value.kind is Kind.REAL:
            kind, dtype = value.kind, promoted
        else:
            kind, dtype = value.kind, meta.dtype("int64" if value.kind is Kind.INT else "bool")
        if kind is Kind.REAL:
            dtype = meta.dtype_or(dtype, promoted)
            value = build.convert(value, kind)
            if declared not in dtypes.FLOATS:  # rounded on store only, so not inside a fused graph
                return build.typed(value, dtype)
        return build.typed(build.store_as(value, kind, dtype), dtype)

    def _forward_graph(self) -> Graph:
        definition, values = self.definition, self._stored
        parameters = (*self.inputs.values(), *self.attrs.values())
        if definition.backward or not definition.has_gradient:
            values = build.call(self, values, [*parameters, *self._seeds])
        outputs = tuple(Output(each.name, value) for each, value in zip(definition.outputs, values))
        checks = tuple(self._scope.checks)
        return Graph(self.name, parameters, self._seeds, outputs, checks, self._scope.names)

    @cached_property
    def _seeds(self) -> tuple[Node, ...]:
        written = self.definition.backward
        calls = syntax.parse(written).calls if written else ()
        in_backward = any(
            name in DRAWS or (name in self.called and self.callees[name]._seeds) for name in calls
        )
        return (SEED,) if self.draws or in_backward else ()

    def inline(self, arguments: Mapping[str, Value], scope: Scope) -> Value:
        """Its outputs as nodes of the formula that calls it."""
        replacements = {SEED: scope.take_draws(self.draws)}
        for each in self.definition.inputs:
            replacements[self.inputs[each.name]] = self._argument(each, arguments)
        for attribute in self.definition.attrs:
            replacements[self.attrs[attribute.name]] = self._argument(attribute, arguments)
        graph = derive.rewritten(self.forward, Rewriter(replacements))
        scope.checks += [check.under(scope.guard) for check in graph.checks]
        for node, name in graph.names.items():
            scope.names.setdefault(node, name)
        results = []
        for output, declared in zip(graph.outputs, self.definition.outputs):
            value = output.value
            if declared.dtype is not None:
                value = build.typed(build.store_as(value, value.kind, value.dtype), value.dtype)
                scope.declared.add(value)
            results.append(value)
        return results[0] if len(results) == 1 else tuple(results)

    def _argument(self, each: Input | Attribute, arguments: Mapping[str, Value]) -> Node:
        placeholder = (self.inputs | self.attrs)[each.name]
        kind, what = placeholder.kind, f"`{each.name}` of `{self.name}`"
        if each.name not in arguments:
            default = self.signature.parameters[each.name].default
            others = self.respelt.get(each.name, ())
            node = constant(default, kind)
            for other in others:
                given = arguments.get(other, ABSENT)
                absent = meta.is_none(given) if isinstance(given, Node) else meta.FALSE
                node = build.select(absent, node, ABSENT)
            return node
        value = arguments[each.name]
        if kind is Kind.AXES:
            return functions.axes_value(value)
        if not isinstance(value, Node) or (value is ABSENT and not placeholder.param[1]):
            raise FormulaError(f"{what} takes one value")
        if isinstance(each, Attribute) and not value.host:
            raise FormulaError(f"{what} is an attribute, and cannot be an array")
        if kind is Kind.TEXT and value is not ABSENT:
            assert isinstance(each, Attribute)
            if value.kind is not kind or (value.op == "const" and value.param not in each.choices):
                raise FormulaError(f"{what} is one of {', '.join(map(repr, each.choices))}")
            return value
        if value.kind is Kind.REAL and kind is not Kind.REAL and value is not ABSENT:
            raise FormulaError(f"{what} takes {kind.name.lower()}s, not floats")
        return build.convert(value, kind)

    @cached_property
    def _slots(self) -> tuple[list[Node], dict[int, Node], Node]:
        """Stand-ins for each output, for each float output's cotangent, and for their mask."""

        def slot(name: str, kind: Kind, like: Node) -> Node:
            return build.slot(f"{name} of {self.name}", kind, like.shape, like.dtype)

        pairs = list(zip(self.definition.outputs, self._stored))
        saved = [slot(each.name, value.kind, value) for each, value in pairs]
        cotangents = {
            at: slot(f"d{each.name}", Kind.REAL, value)
            for at, (each, value) in enumerate(pairs)
            if value.kind is Kind.REAL
        }
        return saved, cotangents, slot(_LIVE, Kind.BOOL, next(iter(cotangents.values())))

    def _from_saved(self) -> Rewriter:
        """Rewrites forward values in terms of the saved outputs."""
        replacements = {}
        saved_inputs = [self._laid[name] for name in self.definition.saves if name in self._laid]
        for output, value, slot in zip(self.definition.outputs, self._values, self._slots[0]):
            if (
                output.name in self.definition.saves
                and not value.host
                and value not in saved_inputs
            ):
                if value.kind is not Kind.REAL or slot.kind is Kind.REAL:
                    replacements[value] = build.convert(slot, value.kind)
        return _ValueRewriter(replacements)

    @cached_property
    def derived_gradients(self) -> dict[str, Node]:
        """The forward's own gradient, whatever `backward` says, from inputs and cotangent slots."""
        names = [each.name for each in self.definition.inputs if each.differentiable]
        seeds = [(self._stored[at], slot) for at, slot in self._slots[1].items()]
        try:
            return dict(zip(names, gradients(seeds, [self.inputs[name] for name in names])))
        except NotDifferentiable as problem:
            hint = "wrap that call in stop_gradient, or give this op a `backward`"
            raise error(self.definition.forward.key, str(problem), hint) from None

    @cached_property
    def _open_backward(self) -> tuple[dict[str, Node], Scope]:
        """Each differentiable input's gradient, from inputs, attributes and the slots."""
        definition, from_saved = self.definition, self._from_saved()
        forward = self._scope
        scope = Scope({}, self.callees, SEED, forward.draw_shape)
        scope.choices = forward.choices
        if definition.backward is None:
            found = {name: from_saved(node) for name, node in self.derived_gradients.items()}
            scope.names = from_saved.carry(forward.names)
            return found, scope
        for name, value in forward.values.items():
            one = isinstance(value, Node)
            scope.values[name] = from_saved(value) if one else tuple(map(from_saved, value))
        scope.names, scope.partial = from_saved.carry(forward.names), set(forward.partial)
        scope.fixed = dict(forward.fixed)
        saved, cotangents, _ = self._slots
        for at, output in enumerate(definition.outputs):
            if output.name in definition.saves and self._values[at].host:
                scope.values[output.name] = saved[at]
            if at in cotangents:
                scope.values[f"d{output.name}"] = cotangents[at]
        for each in definition.inputs:
            scope.values.pop(f"d{each.name}", None)
            if each.differentiable:
                scope.unbroadcast[f"d{each.name}"] = partial(self._unbroadcast, each.name)
            else:
                scope.fixed[f"d{each.name}"] = "the gradient of an input that has none"
        Lowering(syntax.parse(definition.backward), scope).run()
        found = {
            each.name: self._assigned_gradient(each, scope, definition.backward)
            for each in definition.inputs
            if each.differentiable
        }
        return found, scope

    def open_gradients(self) -> tuple[dict[str, Node], dict[str, Node]]:
        """Each input's gradient, and the value of each name that a `backward` can read."""
        from_saved = self._from_saved()
        values = self._scope.values.items()
        readable = {name: from_saved(value) for name, value in values if isinstance(value, Node)}
        for at, slot in self._slots[1].items():
            readable[f"d{self.definition.outputs[at].name}"] = slot
        return self._open_backward[0], readable

    def _assigned_gradient(self, each: Input, scope: Scope, backward: Item) -> Node:
        name = f"d{each.name}"
        gradient = scope.values.get(summed(name))
        if gradient is None and each.default is None:  # only needed where the input is there
            gradient = scope.when_assigned.get(summed(name))
        if not isinstance(gradient, Node):
            some = " on every branch" if name in scope.partial else ""
            hint = f"add `{name} = ...`, or declare `{each.name}` with `grad: false`"
            raise error(backward.key, f"the gradient `{name}` is not assigned{some}", hint)
        return gradient

    def _unbroadcast(self, name: str, term: Node) -> Node:
        _, cotangents, live = self._slots
        term, laid = build.convert(term, Kind.REAL), self._laid[name]
        if term is ABSENT:
            term = meta.ZERO
        if len(cotangents) == 1 and term.shape is live.shape and self._is_pointwise:
            term = build.formula("where(live, term, 0)", live=live, term=term)
        total = build.sum_to(term, laid.shape)
        if laid.op != "rearrange":
            return total
        back = meta.host("inverse_order", Kind.ORDER, laid.args[1], laid.args[0].shape)
        return build.rearrange(total, back)

    @cached_property
    def _is_pointwise(self) -> bool:
        mixing = ("reduce", "sum_to", "piece", "concat", "rearrange")
        laid = set(self._laid.values())
        return all(node.op not in mixing or node in laid for node in arrays(self._stored))

    def pullback(
        self,
        arguments: Sequence[Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        live: Node,
    ) -> list[Node | None]:
        """The written backward, for the differentiator."""
        if not self.differentiable:
            raise NotDifferentiable(f"`{self.name}` has no gradient (`backward: none`)")
        saved, slots, live_slot = self._slots
        replacements = dict(zip((*self.forward.parameters, SEED), arguments))
        replacements |= dict(zip(saved, results)) | {live_slot: live}
        for at, slot in slots.items():
            replacements[slot] = cotangents[at] or build.broadcast(meta.ZERO, results[at].shape)
        rewriter = Rewriter(replacements)
        found = self._open_backward[0]
        gradients = [rewriter(found[name]) if name in found else None for name in self.inputs]
        return gradients + [None] * (len(arguments) - len(gradients))

    @cached_property
    def backward(self) -> Pullback:
        """`<op>_grad`."""
        found, scope = self._open_backward
        return self.close(found, scope.names, scope.checks, self.definition.saves)

    def close(
        self,
        found: Mapping[str, Node],
        names: Mapping[Node, str],
        checks: Sequence[Check],
        saves: Sequence[str],
    ) -> Pullback:
        """Makes a graph of gradients, with inputs in the place of the slots."""
        definition, name = self.definition, f"{self.name}_grad"
        saved, slots, live = self._slots
        positions = {output.name: at for at, output in enumerate(definition.outputs)}
        given = {
            at: build.array_input(f"d{definition.outputs[at].name}", Kind.REAL) for at in slots
        }
        held = {each: self.inputs.get(each) or self._saved_input(positions[each]) for each in saves}
        unsaved = [node for each, node in self.inputs.items() if each not in saves]
        if unsaved and unsaved[0] in arrays(found.values()):
            each = unsaved[0].param[0]
            place = (definition.backward or definition.forward).key
            cause = f"the gradient needs `{each}`, which `saves` leaves out"
            raise error(place, cause, f"add `{each}` to `saves`, or write it from the saved values")
        stand_in = Rewriter({node: next(iter(given.values())) for node in unsaved})
        replacements, fits = {**stand_in.done, live: TRUE}, []
        pairs = [(saved[positions[each]], held[each], each) for each in saves if each in positions]
        pairs += [(slots[at], given[at], definition.outputs[at].name) for at in slots]
        for slot, node, output in pairs:
            what = f"the output {output}"
            value, check = derive.fitted(name, node.param[0], node, stand_in(slot.shape), what)
            replacements[slot] = build.convert(value, slot.kind)
            fits.append(check)
        rewriter = Rewriter(replacements)
        fallback = derive.float_dtype([*held.values(), *given.values()])
        outputs = tuple(
            derive.gradient_output(
                f"d{each}", rewriter(gradient), rewriter(self.inputs[each]), fallback
            )
            for each, gradient in found.items()
        )
        required = [check.map(rewriter) for check in (*self._scope.checks, *checks)]
        carried = rewriter.carry(names)
        carried |= {
            value: node.param[0] for slot, node, _ in pairs if (value := rewriter(slot)) is not node
        }
        parameters = (*held.values(), *given.values(), *self.attrs.values())
        graph = Graph(name, parameters, self._seeds, outputs, (*required, *fits), carried)
        order = list(self.inputs)
        return Pullback(
            graph,
            {at: order.index(each) for at, each in enumerate(saves) if each in order},
            {at: positions[each] for at, each in enumerate(saves) if each in positions},
            {len(saves) + count: at for count, at in enumerate(slots)},
            tuple(order.index(each) for each in found),
        )

    def _saved_input(self, at: int) -> Node:
        """A mask is read as a bool, whatever it is stored as."""
        kind = min(self._values[at].kind, self._stored[at].kind)
        kind = kind if kind is Kind.BOOL else self._stored[at].kind
        return build.array_input(self.definition.outputs[at].name, kind)


class _ValueRewriter(Rewriter):
    """Leaves shapes and dtypes as they are."""

    def needs(self, node: Node) -> Sequence[Node]:
        return () if node.host else super().needs(node)

    def rewrite(self, node: Node) -> Node:
        return node if node.host else super().rewrite(node)
