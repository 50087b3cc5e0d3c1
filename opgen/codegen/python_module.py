"""An op's generated Python: its public functions, its NumPy source and the opdefs it carries."""

from __future__ import annotations

import inspect
import keyword
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from opgen.codegen import render
from opgen.language import library
from opgen.language.definition import REQUIRED, Attribute, Input, Result
from opgen.language.operation import Operation
from opgen.language.parameters import signature
from opgen.plan.naming import Namer
from opgen.plan.program import FORMAT, Program

_ANNOTATIONS = {"axis": "int", "axes": "int | Sequence[int] | None"}
_WIDTH = 96
_TYPE_IMPORTS = """\
from __future__ import annotations
from collections.abc import Sequence
from typing import Any, Literal
from numpy.typing import ArrayLike
"""


class Api(NamedTuple):
    name: str
    direction: str
    parameters: list[str]
    returns: str
    doc: str
    arguments: list[str]


class Respelling(NamedTuple):
    attribute: str
    marker: str  # the global that stands for its default
    default: str
    others: list[str]


def literal(value: Any) -> str:
    """Python source for a default, which reads no name."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"inf": "1e999", "-inf": "-1e999"}.get(repr(value), "1e999 - 1e999")
    return string(value) if isinstance(value, str) else repr(value)


def _escaped(text: str) -> str:
    return "".join(
        char if char == "\n" or (char.isprintable() and char != "\\") else ascii(char)[1:-1]
        for char in text
    )


def string(text: str) -> str:
    return '"' + _escaped(text).replace('"', '\\"').replace("\n", "\\n") + '"'


def _data(value: Any, indent: int) -> str:
    """A literal of nested dicts, lists, strings and None."""
    margin = " " * indent
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else ((None, part) for part in value)
        items = [
            ("" if k is None else f"{string(k)}: ") + _data(part, indent + 4) for k, part in pairs
        ]
        opening, closing = "{}" if isinstance(value, dict) else "[]"
        line = opening + ", ".join(items) + closing
        if "\n" not in line and indent + len(line) <= _WIDTH - 12:
            return line
        return (
            opening + "".join(f"\n{margin}    {item}," for item in items) + f"\n{margin}{closing}"
        )
    if isinstance(value, str) and "\n" in value.rstrip("\n"):
        lines = value.splitlines(keepends=True)
        return "(" + "".join(f"\n{margin}    {string(line)}" for line in lines) + f"\n{margin})"
    return literal(value)


def _annotation(each: Input | Attribute, may_be_none: bool) -> str:
    if isinstance(each, Input):
        base = "ArrayLike"
    elif each.type == "enum":
        base = f"Literal[{', '.join(map(string, each.choices))}]"
    else:
        base = _ANNOTATIONS.get(each.type, each.type)
    return base + (" | None" if may_be_none and not base.endswith("None") else "")


def _docstring(summary: str, formula: str, results: Sequence[str]) -> str:
    wrapped = "\n".join(
        part for line in summary.split("\n") for part in textwrap.wrap(line, _WIDTH - 4) or [""]
    )
    returns = results[0] if len(results) == 1 else f"({', '.join(results)})"
    shown = formula.rstrip().split("\n")
    shown = shown if len(shown) <= 40 else [*shown[:39], "..."]
    parts = [wrapped, textwrap.indent("\n".join(shown), "    "), f"Returns {returns}.\n"]
    body = textwrap.indent("\n\n".join(filter(str.strip, parts)), "    ").lstrip() + "    "
    body = body.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be printed
    return '"""' + _escaped(body).replace('"""', '\\"\\"\\"') + '"""'


class _Module:
    def __init__(self, operation: Operation) -> None:
        self.operation, definition = operation, operation.definition
        declared: list[Input | Attribute | Result] = [
            *definition.inputs,
            *definition.outputs,
            *definition.attrs,
        ]
        # The functions' bodies read these globals, so no parameter may hide them.
        namer = Namer([*keyword.kwlist, *(each.name for each in declared)])
        self.op = namer("_op")
        defaults = {each.name: each.default for each in definition.attrs}
        self.respellings = [
            Respelling(
                name,
                namer(f"_default_{name}"),
                literal(None if defaults[name] is REQUIRED else defaults[name]),
                others,
            )
            for name, others in operation.respelt.items()
        ]

    def _may_be_none(self, each: Input | Attribute, direction: str) -> bool:
        definition = self.operation.definition
        optional = any(each.name == i.name and i.default is None for i in definition.inputs)
        cotangent = direction == "backward" and each.name not in definition.saves
        return optional or (cotangent if isinstance(each, Input) else each.default is None)

    def _api(self, direction: str, arrays: Sequence[Input], doc: str, count: int) -> Api:
        operation = self.operation
        declared: list[Input | Attribute] = [*arrays, *operation.definition.attrs]
        markers = {each.attribute: each.marker for each in self.respellings}
        by_name = {each.name: each for each in declared}
        shaped = signature([d._replace(default=None) if d.name in markers else d for d in declared])
        parameters = []
        for name, parameter in shaped.parameters.items():
            each = by_name[name]
            if parameter.kind is inspect.Parameter.KEYWORD_ONLY and "*" not in parameters:
                parameters.append("*")
            text = f"{name}: {_annotation(each, self._may_be_none(each, direction))}"
            if name in markers or each.default is not REQUIRED:
                text += f" = {markers.get(name) or literal(each.default)}"
            parameters.append(text)
        draws = bool(operation.forward.seeds)
        parameters += [] if "*" in parameters else ["*"]
        parameters += ["out: Any = None", "backend: str | None = None"]
        parameters += ["seed: int | None = None"] if draws else []
        returns = "Any" if count == 1 else f"tuple[{', '.join(['Any'] * count)}]"
        name = operation.name + ("_grad" if direction == "backward" else "")
        arguments = [*by_name, "out", "backend", "seed" if draws else "None"]
        return Api(name, direction, parameters, returns, doc, arguments)

    def apis(self) -> list[Api]:
        operation, definition = self.operation, self.operation.definition
        outputs = [each.name for each in definition.outputs]
        doc = _docstring(
            definition.doc or f"The op {definition.name}.", str(definition.forward.value), outputs
        )
        found = [self._api("forward", definition.inputs, doc, len(outputs))]
        if operation.differentiable:
            graph = operation.backward.graph
            arrays = [
                Input(node.param[0], definition.place, node.kind, REQUIRED, None, False)
                for node in graph.inputs
            ]
            written = str(definition.backward.value) if definition.backward else ""
            summary = f"The gradient of `{definition.name}`. A cotangent of None is zero."
            results = [output.name for output in graph.outputs]
            found.append(
                self._api("backward", arrays, _docstring(summary, written, results), len(results))
            )
        return found

    def api_source(self) -> str:
        return render.fill(
            "python/api.py.j2", op=self.op, apis=self.apis(), respellings=self.respellings
        )


def api_source(operation: Operation) -> tuple[str, str]:
    """The source of the public functions alone, and the global through which they reach the op."""
    module = _Module(operation)
    return _TYPE_IMPORTS + module.api_source(), module.op


def programs(operation: Operation) -> dict[str, Program]:
    graphs = {"forward": operation.forward}
    if operation.differentiable:
        graphs["backward"] = operation.backward.graph
    return {key: Program(graph, f"{operation.name}_{key}") for key, graph in graphs.items()}


def module_source(operation: Operation, found: dict[str, Program], origin: str) -> str:
    module = _Module(operation)
    api = module.api_source()
    numpy = "\n\n".join(render.numpy_function(each, f"_numpy_{key}") for key, each in found.items())
    attrs, carried = operation.definition.attrs, library.carried(operation)
    return render.fill(
        "python/module.py.j2",
        origin=origin,
        op=module.op,
        api=api,
        numpy=numpy,
        uses_np="np." in numpy,
        uses_nm="nm." in numpy,
        uses_literal=any(each.type == "enum" for each in attrs),
        uses_sequence=any(each.type == "axes" for each in attrs),
        format=FORMAT,
        opdefs=_data(carried, 4),
        fingerprints={key: each.fingerprint for key, each in found.items()},
        names=[each.name for each in module.apis()],
    )
