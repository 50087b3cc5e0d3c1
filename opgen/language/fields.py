"""Reads one YAML value as what its key calls for: text, a name, a number, a list or a map."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Collection
from typing import Any

from opgen.language import limits
from opgen.language.source import Item, Place, error
from opgen.language.spelling import suggest

_BOOLS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def as_text(item: Item, what: str) -> str:
    if not isinstance(item.value, str):
        place = item.key if item.value is None else item.place
        hint = "put text that holds `: ` in quotes" if isinstance(item.value, dict) else ""
        raise error(place, f"{what} must be text", hint)
    return item.value


def as_list(item: Item | None) -> list[Item]:
    """A list; one value stands for a list of one."""
    if item is None or item.value is None:
        return []
    return item.value if isinstance(item.value, list) else [item]


def as_map(item: Item | None, what: str, keys: Collection[str] | None = None) -> dict[str, Item]:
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


def as_choice(item: Item, what: str, choices: Collection[str]) -> str:
    text = as_text(item, what)
    if text not in choices:
        hint = suggest(text, choices, f"choose from {', '.join(choices)}")
        raise error(item.place, f"unknown {what} `{text}`", hint)
    return text


def as_name(text: str, place: Place) -> str:
    name = unicodedata.normalize("NFKC", text)
    if keyword.iskeyword(name) or name == "__debug__":
        raise error(
            place, f"`{name}` is a Python keyword", f"choose another name, such as `{name}_`"
        )
    if not name.isidentifier() or len(name.encode()) > limits.NAME_LENGTH:
        cause = f"{text[: limits.NAME_LENGTH]!r} is not a valid name"
        hint = f"use letters, digits and underscores, up to {limits.NAME_LENGTH} bytes"
        raise error(place, cause, "write several as a list: [a, b]" if "," in text else hint)
    return name


def as_names(item: Item | None, what: str) -> list[tuple[str, Place, Item | None]]:
    """Names with their options, from a map, or from a list of names and one-entry maps."""
    found: list[tuple[str, Place, Item | None]] = []
    for entry in as_list(item):
        if isinstance(entry.value, dict):
            found += [(as_name(key, v.key), v.key, v) for key, v in entry.value.items()]
        else:
            found.append(
                (as_name(as_text(entry, f"each of {what}"), entry.place), entry.place, None)
            )
    return found


def as_value(item: Item, type_: str, choices: tuple[str, ...] = ()) -> Any:
    if item.value is None:
        return "null" if "null" in choices else None
    if type_ == "axes" and isinstance(item.value, list):
        return tuple(as_number(part, "axis") for part in item.value)
    if type_ == "enum":
        return as_choice(item, "choice", choices)
    return as_number(item, type_)


def as_number(item: Item, type_: str) -> Any:
    text = as_text(item, f"a value of type {type_}").strip()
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
