"""The arguments of PyTorch's functions. Unlike in `trees`, a list of numbers is no leaf here."""

from collections.abc import Callable
from typing import Any


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, list | tuple):
        return [leaf for part in tree for leaf in leaves(part)]
    if isinstance(tree, slice):
        return [tree.start, tree.stop, tree.step]
    return leaves([*tree.values()]) if isinstance(tree, dict) else [tree]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Any kind of tuple becomes a plain one."""
    if isinstance(tree, list | tuple):
        parts = [mapped(function, part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    if isinstance(tree, slice):
        return slice(*map(function, leaves(tree)))
    if isinstance(tree, dict):
        return {key: mapped(function, part) for key, part in tree.items()}
    return function(tree)
