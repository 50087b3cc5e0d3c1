"""Unique identifiers that keep an opdef's own names wherever the target language allows."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping

from opgen.ir.build import is_for_uint64
from opgen.ir.node import Kind, Node
from opgen.ir.primitives import PRIMITIVES

_CPP_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq
    threadIdx blockIdx blockDim gridDim warpSize linux unix i386 errno stdin stdout stderr assert
    offsetof alloca math_errhandling
    Real Bool Int Scalar DType opgen cast saturate to_real to_int to_bool exp_nonpositive
    divide_by_total cuts given wanted Twofold Scaled twofold literal twofold_maximum twofold_minimum
    scaled_exp scaled_expm1 scaled_erfc scaled_sigmoid scaled_sigmoid_slope scaled_softplus
    scaled_tanh_softplus scaled_tanh_softplus_slope scaled_twice_normal_cdf scaled_gaussian
    scaled_gelu scaled_tanh_gelu scaled_gelu_slope scaled_gelu_sigmoid scaled_gelu_sigmoid_slope
    to_bits from_bits lookup Table Float8E4M3 Float8E5M2
"""
CPP_RESERVED = frozenset(_CPP_WORDS.split()) | frozenset(PRIMITIVES)
# Any of these could be a macro of the compiler's or of CUDA's headers.
_MACRO_LIKE = re.compile(r"[A-Z][A-Z0-9]*_.*|[A-Z][A-Z0-9]+|(cuda|CU)[A-Z_a-z].*")


def cpp_spelling(name: str) -> str:
    """ASCII, and in no namespace that C++ or its headers keep for themselves."""
    words = [
        char if char.isascii() else unicodedata.name(char, "u").split()[-1].lower() for char in name
    ]
    name = re.sub(r"_*[^A-Za-z0-9]+", "_", "".join(words))
    if name[0] == "_" or name[0].isdigit():
        return "v" + name
    return name.rstrip("_") + "_" if _MACRO_LIKE.fullmatch(name) else name


class Namer:
    def __init__(self, reserved: Iterable[str] = (), spell: Callable[[str], str] = str) -> None:
        self._reserved, self._spell = frozenset(reserved), spell
        self._taken: set[str] = set()
        self._next: dict[str, int] = {}

    def __call__(self, wanted: str) -> str:
        name = stem = self._spell(wanted)
        if name in self._reserved:
            name = stem + "_"
        while name in self._taken or name in self._reserved:
            self._next[stem] = self._next.get(stem, 1) + 1
            name = f"{stem.rstrip('_')}_{self._next[stem]}"
        self._taken.add(name)
        return name


_NOUNS = {
    "uniform": "u",
    "index": "position",
    "size": "n",
    "add": "total",
    "subtract": "difference",
    "multiply": "product",
    "divide": "ratio",
    "negative": "minus",
    "sigmoid_slope": "slope",
    "logical_not": "not",
    "concat": "joined",
    "sum_to": "sum",
    "where": "masked",
    "select": "choice",
    "lookup": "entry",
    "to_bits": "code",
    "from_bits": "decoded",
    "left_shift": "shifted",
    "right_shift": "shifted",
    "slice": "part",
    "embed": "padded",
    "regroup": "regrouped",
    "gather": "gathered",
    "shift": "shifted",
    "scatter": "scattered",
    "argtopk": "largest",
    "recur": "running",
}
_INFIXES = {"add": "plus", "subtract": "minus", "multiply": "times", "divide": "over"}
_SAME_THING = ("to_real", "to_int", "to_bool", "rearrange", "broadcast", "cast")
_OF_THE_FIRST = (
    *("reduce", "sum_to", "slice", "embed", "regroup", "gather", "shift", "argtopk", "cummax"),
)
_LONGEST_PARTS = 24


def _word(node: Node, names: Mapping[Node, str]) -> str:
    while node not in names and node.op in _SAME_THING:
        node = node.args[0]
    return names.get(node, "one" if (node.op, node.param) == ("const", 1) else "")


def reduced_axes(node: Node) -> Node | None:
    """The axes that a reduction runs along, where the graph names them."""
    if node.op == "sum_to" and node.args[1].op == "reduced":
        return node.args[1].args[1]
    return node.args[1] if node.op == "reduce" else None


def _is_sum(node: Node) -> bool:
    return node.op == "sum_to" or (node.op, node.param) == ("reduce", "sum")


def _is_mean(node: Node) -> bool:
    if node.op != "divide" or node.args[1].op != "to_real":
        return False
    total, count = node.args[0], node.args[1].args[0]
    return _is_sum(total) and count.op == "size" and count.args[1] is reduced_axes(total)


def describe(node: Node, names: Mapping[Node, str]) -> str:
    """The author's name for a value, or one that says what it is."""
    while node not in names and node.op in _SAME_THING:
        node = node.args[0]
    if node in names:
        return names[node]
    if _is_mean(node) and (word := _word(node.args[0].args[0], names)):
        return f"mean_{word}" if len(word) <= _LONGEST_PARTS else "mean"
    if _is_sum(node) and node.args[0].op == "to_real" and node.args[0].args[0].kind is Kind.BOOL:
        return "count"
    if _is_sum(node) and _is_sum(node.args[0]):
        return "total"
    if node.op == "piece" and (word := _word(node.args[0], names)):
        return f"{word}_part_{node.param + 1}"
    if node.op == "where" and node.args[1].op in ("gather", "shift"):
        return f"{word}_or_fill" if (word := _word(node.args[1].args[0], names)) else "found"
    if node.op == "is_choice" and node.args[0].op == "dtype_of":
        return f"{describe(node.args[0].args[0], names)}_is_{node.param}"
    if is_for_uint64(node):
        return describe(node.args[2], names)
    noun: str = node.param if node.op == "reduce" else _NOUNS.get(node.op, node.op)
    parts = dict.fromkeys(_OF_THE_FIRST, node.args[:1])
    parts |= {"where": node.args[1:], "recur": node.args[1:2], "scatter": node.args[2:3]}
    args = [arg for arg in parts.get(node.op, node.args) if (arg.op, arg.param) != ("const", 0)]
    words = [_word(arg, names) for arg in args]
    if words and all(words) and len("".join(words)) <= _LONGEST_PARTS:
        if node.op in _INFIXES and len(words) == 2:
            return f"_{_INFIXES[node.op]}_".join(words)
        if node.op == "is_choice" and node.param.isidentifier() and node.param.isascii():
            return f"{words[0]}_is_{node.param}"
        if node.op in ("shape_of", "dtype_of"):
            return f"{words[0]}_{node.op[:5]}"
        if node.op == "is_none":
            return f"no_{words[0]}"
        if node.op == "greater" and len(words) == 1:
            return f"{words[0]}_positive"
        if (
            len(words) == 1
            and node.op != "threshold"
            and (len(node.args) == 1 or node.op in parts)
            and node.kind.numeric
        ):
            return f"{noun}_{words[0]}"
    if node.kind is Kind.BOOL:
        return "flag" if node.host else "chosen"
    if not node.kind.numeric:
        return node.kind.name.lower()
    return "total" if noun == "sum" else "value" if noun in CPP_RESERVED else noun


def describe_by_use(node: Node, user: Node, names: Mapping[Node, str]) -> str:
    """As `describe`, but where that has only a word such as "product", what `user` does with it."""
    name = describe(node, names)
    if name not in (*_NOUNS.values(), "value") or node.kind is Kind.BOOL:
        return name
    if user.op == "divide":
        return name if user.args[0] is node else "divisor"
    return {"multiply": "factor", "add": "offset", "subtract": "offset"}.get(user.op, name)
