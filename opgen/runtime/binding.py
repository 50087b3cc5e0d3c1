"""Checks a call's arguments and puts them in the form that back ends take."""

import enum
import numbers
import operator
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import dtypes
from opgen.ir.node import Kind, Node

_PYTHON_NUMBERS = {Kind.BOOL: bool, Kind.INT: int, Kind.REAL: float}
_TYPES = {
    Kind.BOOL: "bool",
    Kind.INT: "int",
    Kind.REAL: "float",
    Kind.AXES: "axes",
    Kind.SEED: "seed",
}
_EXPECTED = {
    "float": "a number",
    "int": "an integer",
    "bool": "True or False",
    "axis": "an integer",
    "axes": "an integer, a sequence of integers or None",
}


class Habit(enum.Enum):
    """What a user of PyTorch may put in an input's place. `habits.py` warns of it."""

    FLAG = "a bool"
    SHAPE = "a bool, or the sizes of the first input's last axes"


class Parameter(NamedTuple):
    node: Node
    type: str  # "array", or an attribute's type
    choices: tuple[str, ...] = ()
    habit: Habit | None = None

    @property
    def name(self) -> str:
        name: str = self.node.param[0]
        return name

    @property
    def optional(self) -> bool:
        return bool(self.node.param[1])


def plain_parameter(node: Node) -> Parameter:
    return Parameter(node, _TYPES.get(node.kind, "enum") if node.host else "array")


class Default(type):
    """A default value that can be told from the same value passed by the caller.

    Each is a class, the only kind of object that torch.compile 2.10 can tell from a symbolic float.
    """

    def __new__(cls, value: object) -> "Default":
        return super().__new__(cls, "default", (), {})

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self.value == other)

    def __hash__(self) -> int:
        return hash(self.value)


def _integer(value: Any) -> int:
    if isinstance(value, bool | np.bool_):
        raise TypeError
    number = operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise OverflowError
    return number


def _real(value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic):
        if value.ndim or not dtypes.name_of(value.dtype):
            raise TypeError
    elif not isinstance(value, numbers.Real):
        raise TypeError
    return float(value)


def attribute_value(op: str, parameter: Parameter, value: Any) -> Any:
    kind = parameter.type
    if type(value) is Default:
        value = value.value
    if (kind == "float" and type(value) is float) or (value is None and parameter.optional):
        return value
    if kind == "seed":
        return seed_value(op, value)
    if kind == "enum":
        if isinstance(value, str) and (value in parameter.choices or not parameter.choices):
            return str(value)
        error = ValueError if isinstance(value, str) else TypeError
        choices = ", ".join(map(repr, parameter.choices))
        raise error(f"{op}: `{parameter.name}` must be one of {choices}, not {value!r}")
    try:
        if kind == "float":
            return _real(value)
        if kind == "bool":
            if isinstance(value, bool | np.bool_) or _integer(value) in (0, 1):
                return bool(value)
            raise TypeError
        if kind == "axes" and (isinstance(value, list | tuple | range) or np.ndim(value) == 1):
            return tuple(map(_integer, value))
        return _integer(value)
    except OverflowError:
        raise ValueError(f"{op}: `{parameter.name}` is too large for 64 bits") from None
    except (TypeError, ValueError):
        array = hasattr(value, "shape") and kind == "float"
        shown = "an array; to pass one, make it an input" if array else repr(value)[:80]
        raise TypeError(
            f"{op}: `{parameter.name}` must be {_EXPECTED[kind]}, not {shown}"
        ) from None


def given_attribute(op: str, parameter: Parameter, value: Any) -> Any:
    """`attribute_value`, where a 0-d array serves as its element, and a whole float as an int."""
    if parameter.type == "axes" and isinstance(value, list | tuple):
        return attribute_value(op, parameter, [_element(parameter, each) for each in value])
    return attribute_value(op, parameter, _element(parameter, value))


def _element(parameter: Parameter, value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    whole = parameter.type in ("int", "axis", "axes") and _is_whole_float(value)
    return int(value) if whole else value


def _is_whole_float(value: Any) -> bool:
    name = dtypes.name_of(value.dtype) if isinstance(value, np.generic) else None
    return (isinstance(value, float) or name in dtypes.ALL_FLOATS) and float(value).is_integer()


def is_python_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def check_dtype(op: str, parameter: Parameter, name: str | None, shown: object) -> str:
    if name is None:
        raise TypeError(
            f"{op}: `{parameter.name}` must hold real numbers, not {shown}; "
            f"the float types are {', '.join(dtypes.ALL_FLOATS)}"
        )
    if parameter.node.kind is not Kind.REAL and name in dtypes.ALL_FLOATS:
        wanted = "integers" if parameter.node.kind is Kind.INT else "bools or integers"
        raise TypeError(f"{op}: `{parameter.name}` must hold {wanted}, not {shown}")
    return name


def scalar_value(op: str, parameter: Parameter, value: float) -> Any:
    check_dtype(op, parameter, "float64" if isinstance(value, float) else "int64", repr(value)[:40])
    try:
        number = _PYTHON_NUMBERS[parameter.node.kind](value)
        return _integer(number) if parameter.node.kind is Kind.INT else number
    except OverflowError:
        raise ValueError(f"{op}: `{parameter.name}` is too large for 64 bits") from None


def is_plain(array: np.ndarray[Any, Any]) -> bool:
    """Whether a kernel can address it as it is."""
    return array.flags.aligned and array.dtype.isnative


def host_array(op: str, parameter: Parameter, value: Any) -> np.ndarray[Any, Any]:
    """`value` as an ndarray that kernels can read. Only an unusual one is copied."""
    array = value
    if type(value) is not np.ndarray:
        if value is None or (isinstance(value, np.ndarray) and hasattr(value, "mask")):
            what = "None" if value is None else "a masked array"
            raise TypeError(f"{op}: `{parameter.name}` must be an array, not {what}")
        try:
            array = np.asarray(value)
        except ValueError as problem:
            raise ValueError(f"{op}: `{parameter.name}` is not an array: {problem}") from None
        if isinstance(value, list | tuple) and not array.size:
            array = array.astype(_PYTHON_NUMBERS[parameter.node.kind])
    shown = array.dtype if array.ndim or array is value else type(value).__name__
    check_dtype(op, parameter, dtypes.name_of(array.dtype), shown)
    result: np.ndarray[Any, Any] = array
    return result if is_plain(array) else result.astype(array.dtype.newbyteorder("="))


def seed_value(op: str, seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
        raise TypeError(f"{op}: `seed` must be an integer, not {type(seed).__name__}")
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"{op}: `seed` must be in [0, 2**64), not {seed}")
    return int(seed)
