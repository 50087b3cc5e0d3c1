"""An op's gradients, written or derived, and the graph of `<op>_grad`.

They are first built on *slots*, stand-ins for the outputs and their cotangents. The differentiator
puts a caller's nodes in their place, and `<op>_grad` its own arguments.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from opgen.caching import cached_property
from opgen.ir import build, derive, meta
from opgen.ir.differentiate import NotDifferentiable, gradients
from opgen.ir.graph import Check, Graph, Pullback
from opgen.ir.meta import FALSE, TRUE
from opgen.ir.node import Kind, Node, arrays
from opgen.ir.rewrite import Rewriter
from opgen.ir.structural import Rearrange, mixes, structure
from opgen.language import syntax
from opgen.language.forward import Forward
from opgen.language.lowering import Lowering
from opgen.language.scope import Scope
from opgen.language.source import Item, error


class OpenGradients(NamedTuple):
    by_input: dict[str, Node]  # from the inputs, the attributes and the slots
    names: dict[Node, str]
    checks: list[Check]


class Backward:
    """For a differentiable op. `seeds` are those of its forward graph."""

    def __init__(self, forward: Forward, seeds: tuple[Node, ...]) -> None:
        self._derived_names = dict(forward.scope.names)  # the differentiator adds the cotangents'
        self._forward, self._definition, self._seeds = forward, forward.definition, seeds
        self._targets = [each.name for each in self._definition.inputs if each.differentiable]
        outputs = list(zip(self._definition.outputs, forward.stored))
        self._results = [self._slot(each.name, value.kind, value) for each, value in outputs]
        self._cotangents = {  # by the output's position
            at: self._slot(f"d{each.name}", Kind.REAL, value)
            for at, (each, value) in enumerate(outputs)
            if value.kind is Kind.REAL
        }
        first = next(iter(self._cotangents.values()))
        self._live = self._slot("the cotangents' mask", Kind.BOOL, first)

    def _slot(self, name: str, kind: Kind, like: Node) -> Node:
        return build.slot(f"{name} of {self._definition.name}", kind, like.shape, like.dtype)

    def _from_saved(self) -> Rewriter:
        """Rewrites forward values in terms of the saved outputs."""
        forward, saves = self._forward, self._definition.saves
        saved_inputs = [forward.laid[name] for name in saves if name in forward.laid]
        replacements = {}
        for output, value, slot in zip(self._definition.outputs, forward.values, self._results):
            truncated = value.kind is Kind.REAL and slot.kind is not Kind.REAL
            if output.name in saves and not (value.host or value in saved_inputs or truncated):
                replacements[value] = build.convert(slot, value.kind)
        return _ValueRewriter(replacements)

    def scope(self) -> Scope:
        """What a written backward starts from: the forward's names, and the cotangents."""
        forward, from_saved = self._forward, self._from_saved()
        scope = Scope({}, forward.scope.callees, forward.scope.draw_shape)
        for name, value in forward.scope.values.items():
            scope.values[name] = (
                from_saved(value) if isinstance(value, Node) else tuple(map(from_saved, value))
            )
        scope.choices, scope.names = forward.scope.choices, from_saved.carry(forward.scope.names)
        scope.fixed, scope.partial = dict(forward.scope.fixed), set(forward.scope.partial)
        for at, output in enumerate(self._definition.outputs):
            if output.name in self._definition.saves and forward.values[at].host:
                scope.values[output.name] = self._results[at]
            if at in self._cotangents:
                scope.values[f"d{output.name}"] = self._cotangents[at]
        for each in self._definition.inputs:
            scope.values.pop(f"d{each.name}", None)
            scope.partial.discard(f"d{each.name}")
            if not each.differentiable:
                scope.fixed[f"d{each.name}"] = "the gradient of an input that has none"
        return scope

    @cached_property
    def derived(self) -> dict[str, Node]:
        forward = self._forward
        seeds = [(forward.stored[at], slot) for at, slot in self._cotangents.items()]
        try:
            leaves = [forward.inputs[name] for name in self._targets]
            found = gradients(seeds, leaves, self._derived_names)
        except NotDifferentiable as problem:
            hint = "wrap that call in stop_gradient, or give this op a `backward`"
            raise error(self._definition.forward.key, str(problem), hint) from None
        return dict(zip(self._targets, found))

    @cached_property
    def open(self) -> OpenGradients:
        if self._definition.backward is not None:
            return self._written(self._definition.backward)
        from_saved = self._from_saved()
        found = {name: from_saved(node) for name, node in self.derived.items()}
        return OpenGradients(found, from_saved.carry(self._derived_names), [])

    def _written(self, backward: Item) -> OpenGradients:
        scope = self.scope()
        sums = {f"d{name}": partial(self._unbroadcast, name) for name in self._targets}
        lowering = Lowering(syntax.parse(backward), scope, sums)
        lowering.run()
        found = {}
        for name in self._targets:
            found[name], assigned = lowering.gradient(f"d{name}")
            # The gradient of an optional input is needed only where that input is there.
            absent = meta.is_none(self._forward.inputs[name])
            if Rewriter({absent: FALSE})(assigned) is not TRUE:
                some = "" if assigned is FALSE else " on every branch"
                hint = f"add `d{name} = ...`, or declare `{name}` with `grad: false`"
                raise error(backward.key, f"the gradient `d{name}` is not assigned{some}", hint)
        return OpenGradients(found, scope.names, scope.checks)

    def _unbroadcast(self, name: str, term: Node) -> Node:
        term, laid, live = build.convert(term, Kind.REAL), self._forward.laid[name], self._live
        # Where a caller's `where` drops this op's result, the term must be 0 even if it is NaN.
        if len(self._cotangents) == 1 and term.shape is live.shape and self._is_pointwise:
            term = build.formula("where(live, term, 0)", live=live, term=term)
        total = build.sum_to(term, laid.shape)
        op = structure(laid)
        return build.make(op.transpose([total], 0)) if isinstance(op, Rearrange) else total

    @cached_property
    def _is_pointwise(self) -> bool:
        laid = set(self._forward.laid.values())
        return all(not mixes(node) or node in laid for node in arrays(self._forward.stored))

    def pullback(
        self,
        arguments: Mapping[Node, Node],
        results: Sequence[Node],
        cotangents: Sequence[Node | None],
        live: Node,
    ) -> dict[str, Node]:
        """Each input's gradient in a caller, whose nodes `arguments` gives for the parameters."""
        replacements = {**arguments, **dict(zip(self._results, results)), self._live: live}
        for at, slot in self._cotangents.items():
            replacements[slot] = cotangents[at] or build.broadcast(meta.ZERO, results[at].shape)
        rewriter = Rewriter(replacements)
        return {name: rewriter(node) for name, node in self.open.by_input.items()}

    def close(
        self,
        found: Mapping[str, Node],
        names: Mapping[Node, str],
        checks: Sequence[Check],
        saves: Sequence[str],
    ) -> Pullback:
        """Makes a graph of gradients, with inputs in the place of the slots."""
        forward, outputs = self._forward, self._definition.outputs
        name, inputs = f"{self._definition.name}_grad", list(forward.inputs)
        positions = {output.name: at for at, output in enumerate(outputs)}
        held = {
            each: forward.inputs.get(each) or self._saved_input(positions[each]) for each in saves
        }
        given = {
            at: build.array_input(f"d{outputs[at].name}", Kind.REAL) for at in self._cotangents
        }
        stand_in = self._stand_in(found, saves, next(iter(given.values())))

        filled = [
            (self._results[positions[each]], held[each], each)
            for each in saves
            if each in positions
        ]
        filled += [(slot, given[at], outputs[at].name) for at, slot in self._cotangents.items()]
        unsaved = next((each for each in inputs if each not in saves), "")
        shaping = next(iter(given.values())).param[0]
        hint = unsaved and f"{unsaved} is not saved, so {shaping} must have the output's shape"
        replacements, fits = {**stand_in.done, self._live: TRUE}, []
        for slot, node, output in filled:
            what = f"the output {output}"
            value, check = derive.fitted(name, node.param[0], node, stand_in(slot.shape), what)
            replacements[slot] = build.convert(value, slot.kind)
            fits.append(check._replace(hint=hint))
        rewriter = Rewriter(replacements)

        fallback = derive.float_dtype([*held.values(), *given.values()])
        results = tuple(
            derive.gradient_output(
                f"d{each}", rewriter(gradient), rewriter(forward.inputs[each]), fallback
            )
            for each, gradient in found.items()
        )
        required = [check.map(rewriter) for check in (*forward.scope.checks, *checks)]
        carried = rewriter.carry(names)
        carried |= {
            value: node.param[0]
            for slot, node, _ in filled
            if (value := rewriter(slot)) is not node
        }
        parameters = (*held.values(), *given.values(), *forward.attrs.values())
        return Pullback(
            Graph(name, parameters, self._seeds, results, (*required, *fits), carried, order=1),
            {at: inputs.index(each) for at, each in enumerate(saves) if each in inputs},
            {at: positions[each] for at, each in enumerate(saves) if each in positions},
            {len(saves) + count: at for count, at in enumerate(self._cotangents)},
            tuple(inputs.index(each) for each in found),
        )

    def _stand_in(
        self, found: Mapping[str, Node], saves: Sequence[str], cotangent: Node
    ) -> Rewriter:
        """Lets the first cotangent give the shape and dtype of an input that is not saved."""
        unsaved = {name: node for name, node in self._forward.inputs.items() if name not in saves}
        for name, node in unsaved.items():
            if node in arrays(found.values()):
                place = (self._definition.backward or self._definition.forward).key
                cause = f"the gradient needs `{name}`, which `saves` leaves out"
                raise error(
                    place, cause, f"add `{name}` to `saves`, or write it from the saved values"
                )
        return Rewriter(dict.fromkeys(unsaved.values(), cotangent))

    def _saved_input(self, at: int) -> Node:
        """A mask is read as a bool, whatever it is stored as."""
        kind = min(self._forward.values[at].kind, self._forward.stored[at].kind)
        kind = kind if kind is Kind.BOOL else self._forward.stored[at].kind
        return build.array_input(self._definition.outputs[at].name, kind)


class _ValueRewriter(Rewriter):
    """Leaves shapes and dtypes as they are."""

    def needs(self, node: Node) -> Sequence[Node]:
        return () if node.host else super().needs(node)

    def rewrite(self, node: Node) -> Node:
        return node if node.host else super().rewrite(node)
