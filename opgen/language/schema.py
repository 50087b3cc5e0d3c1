"""Which keys an opdef has and what each may hold: a tree of items to a definition."""

from __future__ import annotations

import keyword
import unicodedata
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from opgen.ir import dtypes
from opgen.language.definition import (
    ATTRIBUTE_KINDS,
    INPUT_KINDS,
    REQUIRED,
    Attribute,
    Definition,
    Input,
    Result,
    Samples,
)
from opgen.language.fields import (
    as_choice,
    as_list,
    as_map,
    as_name,
    as_names,
    as_number,
    as_text,
    as_value,
)
from opgen.language.source import Item, Place, Source, error

_KEYS = (
    *("name", "doc", "inputs", "outputs", "attrs", "require"),
    *("forward", "backward", "saves", "autocast", "samples"),
)
_CALL_KEYWORDS = ("out", "backend", "seed")


def _attribute(name: str, place: Place, item: Item | None) -> Attribute:
    options = as_map(item, f"attribute `{name}`", ("type", "default", "choices", "sets"))
    if "type" not in options:
        raise error(place, f"attribute `{name}` has no type", "write {type: float, default: 1.0}")
    type_ = as_choice(options["type"], "type", ATTRIBUTE_KINDS)
    choices = tuple(
        "null" if choice.value is None else as_text(choice, "a choice")
        for choice in as_list(options.get("choices"))
    )
    if (type_ == "enum") != bool(choices) or len(set(choices)) < len(choices):
        cause = f"attribute `{name}`: an enum, and only an enum, has distinct `choices`"
        raise error(place, cause, "write {type: enum, choices: [a, b]}")
    if sets := options.get("sets"):
        as_text(sets, "`sets`")
        if "default" in options and options["default"].value is not None:
            raise error(options["default"].key, "an attribute with `sets` has no default")
        return Attribute(name, place, type_, None, choices, sets)
    default = as_value(options["default"], type_, choices) if "default" in options else REQUIRED
    return Attribute(name, place, type_, default, choices)


def _input(name: str, place: Place, item: Item | None, attrs: list[Attribute]) -> Input:
    options = as_map(item, f"input `{name}`", ("dtype", "default", "along", "grad"))
    type_ = (
        as_choice(options["dtype"], "input dtype", INPUT_KINDS) if "dtype" in options else "float"
    )
    default = as_value(options["default"], type_) if "default" in options else REQUIRED
    along = None
    if spec := options.get("along"):
        if isinstance(spec.value, str) and spec.value.isidentifier():
            axes = [attr.name for attr in attrs if attr.type in ("axis", "axes", "int")]
            spec = spec._replace(value=as_name(spec.value, spec.place))
            along = as_choice(spec, "axis attribute", axes)
        else:
            along = as_value(spec, "axes")
    wanted = as_number(options["grad"], "bool") if "grad" in options else True
    return Input(name, place, INPUT_KINDS[type_], default, along, wanted and type_ == "float")


def _output(name: str, place: Place, item: Item | None, inputs: list[Input]) -> Result:
    spec = as_map(item, f"output `{name}`", ("dtype",)).get("dtype")
    if spec is None:
        return Result(name, place, None)
    spec = spec._replace(value=unicodedata.normalize("NFKC", as_text(spec, "`dtype`")))
    choices = [*(each.name for each in inputs), *dtypes.KINDS]
    if spec.value in ("int", "float") and spec.value not in choices:
        hint = "write int64" if spec.value == "int" else "write float32, or an input's name"
        raise error(spec.place, f"an output's dtype `{spec.value}` needs a width", hint)
    return Result(name, place, as_choice(spec, "dtype", choices))


def _samples(item: Item | None, inputs: list[Input], attrs: list[Attribute]) -> Samples:
    options = as_map(item, "`samples`", ("ranges", "shapes", "attrs"))
    names, by_name = [each.name for each in inputs], {attr.name: attr for attr in attrs}

    def bounds(spec: Item) -> tuple[float, float]:
        ends = [as_number(end, "float") for end in as_list(spec)]
        if len(ends) != 2 or not ends[0] <= ends[1]:
            raise error(spec.place, "a range is [low, high]")
        return ends[0], ends[1]

    def shape(spec: Item) -> tuple[int, ...]:
        sizes = tuple(as_number(size, "int") for size in as_list(spec))
        if any(size < 0 for size in sizes):
            raise error(spec.place, "a size cannot be negative")
        return sizes

    def case(spec: Item) -> dict[str, tuple[int, ...]]:
        if isinstance(spec.value, dict):
            return {name: shape(part) for name, part in as_map(spec, "`shapes`", names).items()}
        return {name: shape(spec) for name in names[:1]}

    ranges = as_map(options.get("ranges"), "`ranges`", names)
    values = as_map(options.get("attrs"), "`attrs` of `samples`", by_name)
    return Samples(
        {name: bounds(spec) for name, spec in ranges.items()},
        tuple(map(case, as_list(options.get("shapes")))),
        {
            name: tuple(
                as_value(v, by_name[name].type, by_name[name].choices) for v in as_list(spec)
            )
            for name, spec in values.items()
        },
    )


def _declared_name(top: dict[str, Item], tree: Item) -> tuple[str, Place]:
    if "name" in top:
        text, place = as_text(top["name"], "`name`"), top["name"].place
    else:
        text, place = PurePath(tree.place.source.path).stem, tree.place
        text = "op" if text == "<string>" else text
        if not text.isidentifier():
            cause = f"the file's stem, {text!r}, is not a valid op name"
            raise error(place, cause, "rename the file, or add `name:`")
    return op_name(text, place), place


def op_name(text: str, place: Place) -> str:
    name = as_name(text, place)
    if name.startswith("_"):
        raise error(place, "an op's name cannot start with `_`: a generated package keeps those")
    if name in ("np", "nm"):
        raise error(place, f"`{name}` is the name of an import in generated code", "choose another")
    return name


def _check_names(named: list[Input | Result | Attribute], has_gradient: bool) -> None:
    seen: dict[str, Input | Result | Attribute] = {}
    for each in named:
        if each.name in _CALL_KEYWORDS and not isinstance(each, Result):
            cause = f"`{each.name}` is a keyword argument of every op"
            raise error(each.place, cause, "choose another name")
        if each.name in seen:
            hint = f"it is also declared on line {seen[each.name].place.line + 1}"
            raise error(each.place, f"`{each.name}` is declared twice", hint)
        seen[each.name] = each
    for each in named if has_gradient else ():
        if keyword.iskeyword(f"d{each.name}") and not isinstance(each, Attribute):
            cause = f"the gradient of `{each.name}` would be `d{each.name}`, a Python keyword"
            raise error(each.place, cause, "choose another name")
        owner = seen.get(each.name[1:])
        if each.name[0] == "d" and owner and not isinstance(owner, Attribute):
            cause = f"`{each.name}` is the name of the gradient of `{owner.name}`"
            raise error(each.place, cause, "rename one of them")


def _saves(item: Item | None, inputs: list[Input], outputs: list[Result]) -> tuple[str, ...]:
    names = [each.name for each in inputs]
    if item is None or item.value is None:
        return tuple(names)
    known = [*names, *(output.name for output in outputs)]
    saves = [
        as_choice(Item(name, place, place), "input or output", known)
        for name, place, _ in as_names(item, "`saves`")
    ]
    if len(set(saves)) < len(saves):
        raise error(item.place, "`saves` lists a name twice")
    if reserved := set(saves) & set(_CALL_KEYWORDS):
        raise error(
            item.place, f"`{reserved.pop()}` is a keyword argument of every op", "rename it"
        )
    if len(names) > 1 and (missing := [name for name in names if name not in saves]):
        hint = "only an op with one input may leave it out: its gradient needs each shape"
        raise error(item.place, f"`saves` leaves out the input `{missing[0]}`", hint)
    return tuple(saves)


def define(tree: Item) -> Definition:
    top = as_map(tree, "an opdef", _KEYS)
    for key in ("inputs", "outputs", "forward"):
        if key not in top or top[key].value in (None, []):
            place = top[key].key if key in top else tree.place
            raise error(place, f"the opdef has no `{key}`", "`opgen new NAME` writes an example")
    name, place = _declared_name(top, tree)
    attrs = [_attribute(*entry) for entry in as_names(top.get("attrs"), "`attrs`")]
    inputs = [_input(*entry, attrs) for entry in as_names(top["inputs"], "`inputs`")]
    outputs = [_output(*entry, inputs) for entry in as_names(top["outputs"], "`outputs`")]
    if not inputs or not outputs:
        raise error(tree.place, "an op needs an input and an output")
    if inputs[0].along is not None:
        raise error(inputs[0].place, "`along` names axes of the first input, which cannot have it")
    backward = top.get("backward")
    if backward and backward.value is None:
        hint = "leave it out to have it derived, or write `backward: none`"
        raise error(backward.key, "`backward` is empty", hint)
    has_gradient = not backward or as_text(backward, "`backward`").strip() not in ("none", "None")
    _check_names([*inputs, *outputs, *attrs], has_gradient)
    require = tuple(as_list(top.get("require")))
    for item in (top["forward"], *require):
        as_text(item, "a formula")
    doc = as_text(top["doc"], "`doc`").strip() if "doc" in top and top["doc"].value else ""
    return Definition(
        name,
        place,
        doc,
        tuple(inputs),
        tuple(outputs),
        tuple(attrs),
        require,
        top["forward"],
        backward if has_gradient else None,
        has_gradient,
        _saves(top.get("saves"), inputs, outputs),
        "autocast" in top and bool(as_choice(top["autocast"], "autocast type", ["float32"])),
        _samples(top.get("samples"), inputs, attrs),
        tree,
    )


def from_plain(data: Mapping[str, Any], path: str) -> Definition:
    """The definition that `Definition.plain` gave `data` for."""
    place = Place(Source(path))

    def tree(value: Any) -> Item:
        if isinstance(value, Mapping):
            value = {key: tree(part) for key, part in value.items()}
        elif isinstance(value, list):
            value = [tree(part) for part in value]
        return Item(value, place, place)

    return define(tree(data))
