"""Reads `--shape` and `--attr`, and shares them out among the ops."""

from __future__ import annotations

import ast
import contextlib
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opgen.ir.shapes import MOST_AXES
from opgen.ir.validity import MOST_ELEMENTS
from opgen.language.definition import REQUIRED, Attribute, Definition
from opgen.language.operation import Operation
from opgen.language.spelling import suggest
from opgen.runtime import binding

Dims = tuple[int | str, ...]  # fixed sizes, and names

NUMBERS = ("float", "int")  # the types of the attributes that are arguments
_MOST_NAMES = 12
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class ExportError(Exception):
    """What was asked for cannot be exported."""


class Order(NamedTuple):
    """What the flags say of one op."""

    operation: Operation
    shapes: dict[str, Dims]  # of the inputs that are present
    fixed: dict[str, Any]  # each attribute's value, but for those that a call chooses


def _assignments(
    flag: str,
    texts: Sequence[str],
    operations: Sequence[Operation],
    names: Callable[[Definition], list[str]],
) -> dict[str, dict[str, str]]:
    """For each op, the values that the flag gives it. `OP.NAME` wins over `NAME`."""
    known = {each.name: names(each.definition) for each in operations}
    given: dict[tuple[str, str], str] = {}
    what, form = ("input", "x=B,T,D") if flag == "--shape" else ("attribute", "axis=1")
    for text in texts:
        target, equals, value = (part.strip() for part in text.partition("="))
        op, _, name = unicodedata.normalize("NFKC", target).rpartition(".")
        if not equals or not name:
            raise ExportError(f"{flag} {text}: write a name and a value, as in `{flag} {form}`")
        if op and op not in known:
            hint = suggest(op, known, f"the ops are {', '.join(known)}")
            raise ExportError(f"{flag} {text}: `{op}` is not being exported; {hint}")
        choices = known[op] if op else [*dict.fromkeys(n for each in known.values() for n in each)]
        if name not in choices:
            hint = suggest(name, choices, f"the {what}s are {', '.join(choices) or 'none'}")
            raise ExportError(f"{flag} {text}: there is no {what} `{name}`; {hint}")
        if given.setdefault((op, name), value) != value:
            raise ExportError(f"{flag} gives `{target}` twice, as {given[op, name]} and as {value}")
    return {
        op: {n: v for scope in ("", op) for (o, n), v in given.items() if o == scope and n in own}
        for op, own in known.items()
    }


def _dims(name: str, text: str) -> Dims:
    bare = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    parts = [part.strip() for part in bare.strip().removesuffix(",").split(",")] if bare else []
    for part in parts:
        is_number = part.isascii() and part.isdecimal() and len(part) < 20
        if not part.isidentifier() and not (is_number and int(part) < MOST_ELEMENTS):
            raise ExportError(
                f"--shape {name}={text}: `{part}` is neither a size nor a name for one; "
                "write them with commas between, as in B,T,768"
            )
    if len(parts) > MOST_AXES:
        raise ExportError(f"--shape {name}: an array has at most {MOST_AXES} axes")
    return tuple(part if part.isidentifier() else int(part) for part in parts)


def _value(operation: Operation, attribute: Attribute, text: str) -> Any:
    if attribute.sets:
        main = next(name for name, others in operation.respelt.items() if attribute.name in others)
        raise ExportError(
            f"--attr {attribute.name}: an export has only its other spelling, `{main}`"
        )
    value: Any = text if text in attribute.choices else _WORDS.get(text.lower(), text)
    if isinstance(value, str) and text not in attribute.choices:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = float(text) if attribute.type == "float" else ast.literal_eval(text)
    parameter = binding.Parameter(
        operation.attrs[attribute.name], attribute.type, attribute.choices
    )
    try:
        return binding.given_attribute(operation.name, parameter, value)
    except (TypeError, ValueError) as problem:
        raise ExportError(f"--attr {attribute.name}={text}: {problem}") from None


def _order(operation: Operation, shapes: Mapping[str, str], attrs: Mapping[str, str]) -> Order:
    op, definition = operation.name, operation.definition
    for each in definition.inputs:
        if each.name not in shapes and each.default is REQUIRED:
            raise ExportError(
                f"{op} needs the shape of `{each.name}`, as in `--shape {each.name}=B,T,D`: "
                "a name is a size that each call gives, and a number is fixed"
            )
    fixed = {}
    for attribute in definition.attrs:
        if attribute.name in attrs:
            fixed[attribute.name] = _value(operation, attribute, attrs[attribute.name])
        elif attribute.sets:
            fixed[attribute.name] = None
        elif attribute.type not in NUMBERS:
            if attribute.default is REQUIRED:
                raise ExportError(f"{op} needs a value: add `--attr {attribute.name}=VALUE`")
            fixed[attribute.name] = attribute.default
    dims = {e.name: _dims(e.name, shapes[e.name]) for e in definition.inputs if e.name in shapes}
    if len(size_names(dims)) > _MOST_NAMES:
        raise ExportError(
            f"{op} has more than {_MOST_NAMES} named sizes, which make too many variants; "
            "give numbers for some in --shape"
        )
    return Order(operation, dims, fixed)


def size_names(shapes: Mapping[str, Dims]) -> list[str]:
    return [*dict.fromkeys(n for dims in shapes.values() for n in dims if isinstance(n, str))]


def orders(
    operations: Sequence[Operation], shapes: Sequence[str], attrs: Sequence[str]
) -> list[Order]:
    inputs = _assignments("--shape", shapes, operations, lambda d: [e.name for e in d.inputs])
    values = _assignments("--attr", attrs, operations, lambda d: [e.name for e in d.attrs])
    return [_order(each, inputs[each.name], values[each.name]) for each in operations]
