"""Formula text to Python syntax trees. They are only ever read, never compiled or run."""

import ast
import re
import warnings
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from opgen.language import limits
from opgen.language.source import Item, OpdefError, Place, error


class Formula(NamedTuple):
    item: Item
    statements: list[ast.stmt]
    operations: int
    calls: Counter[str]
    first_calls: dict[str, ast.expr]

    def place(self, tree: ast.stmt | ast.expr | ast.keyword) -> Place:
        return self.at(tree.lineno, tree.col_offset)

    def at(self, line: int, byte: int) -> Place:
        assert isinstance(self.item.value, str)
        text = _normalised(self.item.value).split("\n")[line - 1]
        return self.item.locate(line - 1, len(text.encode()[:byte].decode(errors="ignore")))

    def operator_place(self, left: ast.expr) -> Place:
        """Where the operator after `left` stands."""
        assert isinstance(self.item.value, str) and left.end_lineno and left.end_col_offset
        rest = self.item.value.split("\n")[left.end_lineno - 1].encode()[left.end_col_offset :]
        return self.at(left.end_lineno, left.end_col_offset + len(rest) - len(rest.lstrip(b" )")))

    def error(
        self, tree: ast.stmt | ast.expr | ast.keyword, cause: str, hint: str = ""
    ) -> OpdefError:
        return error(self.place(tree), cause, hint)


def _normalised(text: str) -> str:
    return text.replace("\r", " ")


def _syntax_tree(item: Item) -> ast.Module:
    assert isinstance(item.value, str)
    if len(re.findall(r"[\w.]+|\S", item.value)) > limits.FORMULA_TOKENS:
        cause = f"the formula has more tokens than the limit of {limits.FORMULA_TOKENS}"
        raise error(item.key, cause)
    for number, line in enumerate(item.value.split("\n")):
        if "\t" in line[: len(line) - len(line.lstrip())]:
            place = item.locate(number, len(line) - len(line.lstrip()))
            place = place._replace(column=max(place.text.find("\t"), 0))
            raise error(place, "a formula is indented with a tab", "use spaces")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(_normalised(item.value))
    except SyntaxError as problem:
        if "too many" in problem.msg:
            raise _too_deep(item.place) from None
        place = item.locate(max((problem.lineno or 1) - 1, 0), max((problem.offset or 1) - 1, 0))
        hint = "formulas are Python statements, such as `y = x * 2`"
        if item.style != "|" and item.value.count("=") > 1:
            hint = "write `|` after the key, so that YAML keeps one statement per line"
        elif "never closed" in problem.msg and item.place.text[: item.place.column].count("["):
            hint = "in a [...] list, YAML ends an item at each comma; write one `- item` per line"
        raise error(place, f"invalid formula: {problem.msg}", hint) from None
    except (RecursionError, MemoryError):
        raise _too_deep(item.place) from None
    except ValueError as problem:  # a null byte or a lone surrogate
        raise error(item.place, f"invalid formula: {problem}") from None


def _too_deep(place: Place) -> OpdefError:
    cause = f"the formula is nested deeper than the limit of {limits.FORMULA_DEPTH}"
    return error(place, cause, "name some of its parts in statements of their own")


def parse(item: Item) -> Formula:
    return _parse(_Identity(item))


class _Identity:
    """A cache key for an item, whose lists have no hash."""

    def __init__(self, item: Item) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item


@lru_cache(maxsize=64)  # measuring, finding calls and lowering all read the same formula
def _parse(key: _Identity) -> Formula:
    item = key.item
    module = _syntax_tree(item)
    formula = Formula(item, module.body, 0, Counter(), {})
    operations = 0
    stack: list[tuple[ast.AST, int]] = [(statement, 0) for statement in reversed(module.body)]
    while stack:
        tree, depth = stack.pop()
        if isinstance(tree, ast.expr | ast.stmt):
            if depth > limits.FORMULA_DEPTH:
                raise _too_deep(formula.place(tree))
            operations += not isinstance(tree, ast.Name | ast.Constant)
        if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name):
            formula.calls[tree.func.id] += 1
            formula.first_calls.setdefault(tree.func.id, tree)
        if not isinstance(tree, ast.Name | ast.Constant):
            stack += [(child, depth + 1) for child in ast.iter_child_nodes(tree)][::-1]
    return formula._replace(operations=operations)
