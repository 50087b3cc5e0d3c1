"""An opdef's keys, validated and frozen. Formulas are still text here."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from opgen.ir import dtypes
from opgen.ir.node import Kind
from opgen.language import limits
from opgen.language.source import Item, Place, Source, error, suggest

_KEYS = (
    *("name", "doc", "inputs", "outputs", "attrs", "require"),
    *("forward", "backward", "saves", "samples"),
)
_INPUT_KINDS = {"float": Kind.REAL, "int": Kind.INT, "bool": Kind.BOOL}
ATTRIBUTE_KINDS = _INPUT_KINDS | {"enum": Kind.TEXT, "axis": Kind.AXES, "axes": Kind.AXES}
_BOOLS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_CALL_KEYWORDS = ("out", "backend", "seed")


class _Required:
    def __repr__(self) -> str:
        return "REQUIRED"


REQUIRED = _Required()


class Input(NamedTuple):
    name: str
    place: Place
    kind: Kind
    default: Any  # REQUIRED, None or a number
    along: str | int | tuple[int, ...] | None
    differentiable: bool


class Result(NamedTuple):
    name: str
    place: Place
    dtype: str | None  # an input's name or a storage type


class Attribute(NamedTuple):
    name: str
    place: Place
    type: str
    default: Any
    choices: tuple[str, ...] = ()
    sets: Item | None = None


class Samples(NamedTuple):
    """Hints for drawing test inputs."""

    ranges: Mapping[str, tuple[float, float]]
    shapes: tuple[Mapping[str, tuple[int, ...]], ...]  # each names some of the inputs
    attrs: Mapping[str, tuple[Any, ...]]


class Definition(NamedTuple):
    name: str
    place: Place
    doc: str
    inputs: tuple[Input, ...]
    outputs: tuple[Result, ...]
    attrs: tuple[Attribute, ...]
    require: tuple[Item, ...]
    forward: Item
    backward: Item | None  # None: derived
    has_gradient: bool
    saves: tuple[str, ...]
    samples: Samples
    tree: Item

    def plain(self) -> dict[str, Any]:
        """The opdef as Python literals, which `from_plain` reads without YAML."""
        return {"name": self.name} | {k: v for k, v in _plain(self.tree).items() if k != "name"}


def _plain(item: Item) -> Any:
    if isinstance(item.value, dict):
        return {key: _plain(value) for key, value in item.value.items()}
    return [_plain(value) for value in item.value] if isinstance(item.value, list) else item.value


def from_plain(data: Mapping[str, Any], path: str) -> Definition:
    place = Place(Source(path))

    def tree(value: Any) -> Item:
        if isinstance(value, Mapping):
            value = {key: tree(part) for key, part in value.items()}
        elif isinstance(value, list):
            value = [tree(part) for part in value]
        return Item(value, place, place)

    return define(tree(data))


def _text(item: Item, what: str) -> str:
    if not isinstance(item.value, str):
        raise error(item.key if item.value is None else item.place, f"{what} must be text")
    return item.value


def _list(item: Item | None) -> list[Item]:
    """A list; one value stands for a list of one."""
    if item is None or item.value is None:
        return []
    return item.value if isinstance(item.value, list) else [item]


def _map(item: Item | None, what: str, keys: Collection[str] | None = None) -> dict[str, Item]:
    if item is None or item.value is None:
        return {}
    if not isinstance(item.value, dict):
        example = f"such as {{{next(iter(keys))}: ...}}" if keys else "of names"
        raise error(item.place, f"{what} must be a map", f"write a map {example}")
    for key, value in item.value.items():
        if keys is not None and key not in keys:
            hint = suggest(key, keys, f"the keys are {', '.join(keys)}")
            raise error(value.key, f"unknown key `{key}` in {what}", hint)
    return item.value


def _choice(item: Item, what: str, choices: Collection[str]) -> str:
    text = _text(item, what)
    if text not in choices:
        hint = suggest(text, choices, f"choose from {', '.join(choices)}")
        raise error(item.place, f"unknown {what} `{text}`", hint)
    return text


def _name(text: str, place: Place) -> str:
    name = unicodedata.normalize("NFKC", text)
    if keyword.iskeyword(name) or name == "__debug__":
        raise error(
            place, f"`{name}` is a Python keyword", f"choose another name, such as `{name}_`"
        )
    if not name.isidentifier() or len(name.encode()) > limits.NAME_LENGTH:
        cause = f"{text[: limits.NAME_LENGTH]!r} is not a valid name"
        raise error(place, cause, "use letters, digits and underscores, as in Python")
    return name


def _named(item: Item | None, what: str) -> list[tuple[str, Place, Item | None]]:
    """Names with their options, from a map, or from a list of names and one-entry maps."""
    found: list[tuple[str, Place, Item | None]] = []
    for entry in _list(item):
        if isinstance(entry.value, dict):
            found += [(_name(key, v.key), v.key, v) for key, v in entry.value.items()]
        else:
            found.append((_name(_text(entry, f"each of {what}"), entry.place), entry.place, None))
    return found


def _value(item: Item, type_: str, choices: tuple[str, ...] = ()) -> Any:
    if item.value is None:
        return "null" if "null" in choices else None
    if type_ == "axes" and isinstance(item.value, list):
        return tuple(_number(part, "axis") for part in item.value)
    if type_ == "enum":
        return _choice(item, "choice", choices)
    return _number(item, type_)


def _number(item: Item, type_: str) -> Any:
    text = _text(item, f"a value of type {type_}").strip()
    try:
        if type_ == "bool":
            return _BOOLS[text.lower()]
        if type_ == "float":
            return float(re.sub(r"\.(inf|nan)$", r"\1", text.lower()))
        if -(2**63) <= (number := int(text)) < 2**63:
            return number
    except (KeyError, ValueError):
        pass
    examples = {"bool": "true or false", "float": "a number, such as 1.0 or 1e-5"}
    hint = "write null for None" if text == "None" else f"write {examples.get(type_, 'an integer')}"
    raise error(item.place, f"`{text[:100]}` is not a value of type {type_}", hint)


def _attribute(name: str, place: Place, item: Item | None) -> Attribute:
    options = _map(item, f"attribute `{name}`", ("type", "default", "choices", "sets"))
    if "type" not in options:
        raise error(place, f"attribute `{name}` has no type", "write {type: float, default: 1.0}")
    type_ = _choice(options["type"], "type", ATTRIBUTE_KINDS)
    choices = tuple(
        "null" if choice.value is None else _text(choice, "a choice")
        for choice in _list(options.get("choices"))
    )
    if (type_ == "enum") != bool(choices) or len(set(choices)) < len(choices):
        cause = f"attribute `{name}`: an enum, and only an enum, has distinct `choices`"
        raise error(place, cause, "write {type: enum, choices: [a, b]}")
    if sets := options.get("sets"):
        _text(sets, "`sets`")
        if "default" in options and options["default"].value is not None:
            raise error(options["default"].key, "an attribute with `sets` has no default")
        return Attribute(name, place, type_, None, choices, sets)
    default = _value(options["default"], type_, choices) if "default" in options else REQUIRED
    return Attribute(name, place, type_, default, choices)


def _input(name: str, place: Place, item: Item | None, attrs: list[Attribute]) -> Input:
    options = _map(item, f"input `{name}`", ("dtype", "default", "along", "grad"))
    type_ = (
        _choice(options["dtype"], "input dtype", _INPUT_KINDS) if "dtype" in options else "float"
    )
    default = _value(options["default"], type_) if "default" in options else REQUIRED
    along = None
    if spec := options.get("along"):
        if isinstance(spec.value, str) and spec.value.isidentifier():
            axes = [attr.name for attr in attrs if attr.type in ("axis", "axes", "int")]
            spec = spec._replace(value=_name(spec.value, spec.place))
            along = _choice(spec, "axis attribute", axes)
        else:
            along = _value(spec, "axes")
    wanted = _number(options["grad"], "bool") if "grad" in options else True
    return Input(name, place, _INPUT_KINDS[type_], default, along, wanted and type_ == "float")


def _output(name: str, place: Place, item: Item | None, inputs: list[Input]) -> Result:
    spec = _map(item, f"output `{name}`", ("dtype",)).get("dtype")
    if spec is None:
        return Result(name, place, None)
    spec = spec._replace(value=unicodedata.normalize("NFKC", _text(spec, "`dtype`")))
    return Result(name, place, _choice(spec, "dtype", [*(i.name for i in inputs), *dtypes.KINDS]))


def _samples(item: Item | None, inputs: list[Input], attrs: list[Attribute]) -> Samples:
    options = _map(item, "`samples`", ("ranges", "shapes", "attrs"))
    names, by_name = [each.name for each in inputs], {attr.name: attr for attr in attrs}

    def bounds(spec: Item) -> tuple[float, float]:
        ends = [_number(end, "float") for end in _list(spec)]
        if len(ends) != 2 or not ends[0] <= ends[1]:
            raise error(spec.place, "a range is [low, high]")
        return ends[0], ends[1]

    def shape(spec: Item) -> tuple[int, ...]:
        sizes = tuple(_number(size, "int") for size in _list(spec))
        if any(size < 0 for size in sizes):
            raise error(spec.place, "a size cannot be negative")
        return sizes

    def case(spec: Item) -> dict[str, tuple[int, ...]]:
        if isinstance(spec.value, dict):
            return {name: shape(part) for name, part in _map(spec, "`shapes`", names).items()}
        return {name: shape(spec) for name in names[:1]}

    ranges = _map(options.get("ranges"), "`ranges`", names)
    values = _map(options.get("attrs"), "`attrs` of `samples`", by_name)
    return Samples(
        {name: bounds(spec) for name, spec in ranges.items()},
        tuple(map(case, _list(options.get("shapes")))),
        {
            name: tuple(_value(v, by_name[name].type, by_name[name].choices) for v in _list(spec))
            for name, spec in values.items()
        },
    )


def _op_name(top: dict[str, Item], tree: Item) -> tuple[str, Place]:
    if "name" in top:
        text, place = _text(top["name"], "`name`"), top["name"].place
    else:
        text, place = PurePath(tree.place.source.path).stem, tree.place
        text = "op" if text == "<string>" else text
        if not text.isidentifier():
            cause = f"the file's stem, {text!r}, is not a valid op name"
            raise error(place, cause, "rename the file, or add `name:`")
    name = _name(text, place)
    if name.startswith("_"):
        raise error(place, "an op's name cannot start with `_`: a generated package keeps those")
    if name in ("np", "nm"):
        raise error(place, f"`{name}` is the name of an import in generated code", "choose another")
    return name, place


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
        owner = seen.get(each.name[1:])
        if each.name[0] == "d" and owner and not isinstance(owner, Attribute):
            cause = f"`{each.name}` is the name of the gradient of `{owner.name}`"
            raise error(each.place, cause, "rename one of them")


def _saves(item: Item | None, inputs: list[Input], outputs: list[Result]) -> tuple[str, ...]:
    names = [each.name for each in inputs]
    if item is None:
        return tuple(names)
    known = [*names, *(output.name for output in outputs)]
    saves = [
        _choice(Item(name, place, place), "input or output", known)
        for name, place, _ in _named(item, "`saves`")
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
    top = _map(tree, "an opdef", _KEYS)
    for key in ("inputs", "outputs", "forward"):
        if key not in top or top[key].value in (None, []):
            place = top[key].key if key in top else tree.place
            raise error(place, f"the opdef has no `{key}`", "`opgen new NAME` writes an example")
    name, place = _op_name(top, tree)
    attrs = [_attribute(*entry) for entry in _named(top.get("attrs"), "`attrs`")]
    inputs = [_input(*entry, attrs) for entry in _named(top["inputs"], "`inputs`")]
    outputs = [_output(*entry, inputs) for entry in _named(top["outputs"], "`outputs`")]
    if not inputs or not outputs:
        raise error(tree.place, "an op needs an input and an output")
    if inputs[0].along is not None:
        raise error(inputs[0].place, "`along` names axes of the first input, which cannot have it")
    backward = top.get("backward")
    if backward and backward.value is None:
        hint = "leave it out to have it derived, or write `backward: none`"
        raise error(backward.key, "`backward` is empty", hint)
    has_gradient = not backward or _text(backward, "`backward`").strip() not in ("none", "None")
    _check_names([*inputs, *outputs, *attrs], has_gradient)
    require = tuple(_list(top.get("require")))
    for item in (top["forward"], *require):
        _text(item, "a formula")
    doc = _text(top["doc"], "`doc`").strip() if "doc" in top and top["doc"].value else ""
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
        _samples(top.get("samples"), inputs, attrs),
        tree,
    )
