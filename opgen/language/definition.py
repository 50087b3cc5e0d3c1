"""An opdef's keys, validated and frozen. Formulas are still text here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from opgen.ir.node import Kind
from opgen.language.source import Item, Place

INPUT_KINDS = {"float": Kind.REAL, "int": Kind.INT, "bool": Kind.BOOL}
ATTRIBUTE_KINDS = INPUT_KINDS | {"enum": Kind.TEXT, "axis": Kind.AXES, "axes": Kind.AXES}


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
    autocast: bool  # under torch.autocast, its float outputs are at least float32
    samples: Samples
    tree: Item

    def plain(self) -> dict[str, Any]:
        """The opdef as Python literals, which `schema.from_plain` reads without YAML."""
        return {"name": self.name} | {k: v for k, v in _plain(self.tree).items() if k != "name"}


def _plain(item: Item) -> Any:
    if isinstance(item.value, dict):
        return {key: _plain(value) for key, value in item.value.items()}
    return [_plain(value) for value in item.value] if isinstance(item.value, list) else item.value
