"""YAML text to a tree of items. The only module that imports YAML."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import yaml

from opgen.language import comments, limits
from opgen.language.source import Item, OpdefError, Place, Source, error

_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTES = ("'", '"')
_BLOCK_HINT = "write a formula as `forward: |` with its lines indented below, and quote other text"
# What editors and web pages put into text, and YAML's own message would not name.
_PASTED = (
    ("\t", "YAML does not allow a tab here", "use spaces"),
    ("\xa0", "YAML does not take a no-break space for a space", "retype it"),
    ("^```", "a Markdown fence is not YAML", "remove the line"),
)


def read_file(path: Path) -> Item:
    start = Place(Source(str(path)))
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
        if len(data) > limits.FILE_BYTES:
            raise _too_large(start)
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except OSError as problem:
        raise error(start, f"cannot read the file: {problem.strerror}") from None
    except UnicodeDecodeError as problem:
        lines = data[: problem.start].split(b"\n")
        place = start._replace(line=len(lines) - 1, column=len(lines[-1]))
        raise error(place, "the file is not UTF-8 text", "save it as UTF-8") from None
    return read_text(text, str(path))


def _too_large(place: Place) -> OpdefError:
    return error(place, f"the opdef is larger than the limit of {limits.FILE_BYTES} bytes")


def read_text(text: str, path: str) -> Item:
    if len(text) > limits.FILE_BYTES:
        raise _too_large(Place(Source(path)))
    lines = [line.rstrip() for line in re.split("\r\n|\r|\n", text.removeprefix("\ufeff"))]
    source = Source(path, lines)
    text = "\n".join(lines)
    try:
        return _Composer(source, text).document()
    except yaml.MarkedYAMLError as problem:
        mark = problem.problem_mark or problem.context_mark
        place = Place(source, mark.line, mark.column) if mark else Place(source)
        # YAML notices a missing space after a key only at the next key.
        for line in (place.line, max(place.line - 1, 0)):
            for pattern, cause, hint in _PASTED:
                if found := re.search(pattern, Place(source, line).text):
                    raise error(Place(source, line, found.start()), cause, hint) from None
        raise error(place, f"invalid YAML: {problem.problem}", _BLOCK_HINT) from None
    except yaml.reader.ReaderError as problem:
        before = text[: problem.position].split("\n")
        place = Place(source, len(before) - 1, len(before[-1]))
        cause = f"YAML does not allow the character U+{problem.character:04X}"
        raise error(place, cause, "remove it") from None
    except OpdefError:
        raise
    except (ValueError, OverflowError) as problem:  # an escape beyond Unicode
        raise error(Place(source), f"invalid YAML: {problem}") from None


class _Composer:
    def __init__(self, source: Source, text: str) -> None:
        self._source, self._text = source, text
        self._events: Iterator[yaml.Event] = yaml.parse(text, yaml.SafeLoader)
        self._anchors: dict[str, tuple[Item, int]] = {}
        self._count = 0

    def _place(self, event: yaml.Event) -> Place:
        assert event.start_mark is not None
        return Place(self._source, event.start_mark.line, event.start_mark.column)

    def document(self) -> Item:
        next(self._events)
        if isinstance(next(self._events), yaml.StreamEndEvent):
            raise error(Place(self._source), "the opdef is empty", "`opgen new NAME` starts one")
        item = self._item(next(self._events), 0)
        next(self._events)
        if not isinstance(extra := next(self._events), yaml.StreamEndEvent):
            raise error(self._place(extra), "a second YAML document", "keep one op per file")
        return item

    def _item(self, event: yaml.Event, depth: int, is_key: bool = False) -> Item:
        assert isinstance(event, yaml.NodeEvent)
        place, before = self._place(event), self._count
        if depth > limits.YAML_DEPTH:
            raise error(place, f"YAML nested deeper than the limit of {limits.YAML_DEPTH}")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise error(place, f"unknown YAML alias `{event.anchor}`")
            item, size = self._anchors[event.anchor]
            self._add(size, place)
            return item
        if getattr(event, "tag", None):
            raise error(place, "YAML tags are not allowed", "remove the `!...`, or quote the text")
        self._add(1, place)
        if isinstance(event, yaml.ScalarEvent):
            null = event.style is None and event.value in _NULLS and not is_key
            value = None if null else event.value
            item = Item(value, place, place, event.style or "", self._line_ends(event))
        elif isinstance(event, yaml.SequenceStartEvent):
            item = Item(list(self._children(depth)), place, place)
        else:
            item = Item(self._mapping(depth), place, place)
        if event.anchor:
            self._anchors[event.anchor] = item, self._count - before
        return item

    def _line_ends(self, event: yaml.ScalarEvent) -> tuple[int, ...]:
        """Where in a scalar each line of the file ends. Folding changes only white space."""
        if "#" not in event.value:
            return ()
        assert event.start_mark is not None and event.end_mark is not None
        raw = self._text[event.start_mark.index : event.end_mark.index]
        if event.anchor:
            raw = re.sub(r"^&\S+(\s+#.*)*\s*", "", raw)
        lines = re.split("[\n\x85\u2028\u2029]", raw[1:-1] if event.style in _QUOTES else raw)
        if event.style in ("|", ">"):
            del lines[0]
        elif event.style == "'":
            lines = [line.replace("''", "'") for line in lines]
        elif event.style == '"':  # The space completes a backslash that ends the line.
            lines = [yaml.safe_load(f'"{line} "') for line in lines]
        ends = [found.end() for found in re.finditer(r"\S", event.value)]
        counts = accumulate(len("".join(line.split())) for line in lines)
        return tuple(ends[count - 1] for count in counts if 0 < count <= len(ends))

    def _add(self, values: int, place: Place) -> None:
        self._count += values
        if self._count > limits.YAML_VALUES:
            cause = f"more YAML values, aliases expanded, than the limit of {limits.YAML_VALUES}"
            raise error(place, cause)

    def _children(self, depth: int, keyed: bool = False) -> Iterator[Item]:
        is_key = keyed
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._item(event, depth + 1, is_key)
            is_key = keyed and not is_key

    def _mapping(self, depth: int) -> dict[str, Item]:
        found: dict[str, Item] = {}
        merged: dict[str, Item] = {}
        children = self._children(depth, keyed=True)
        for key in children:
            name = key.value
            if not isinstance(name, str):
                raise error(key.place, "a key must be a name")
            if name in found:
                hint = f"it is also on line {found[name].key.line + 1}; keep one"
                raise error(key.place, f"duplicate key `{name}`", hint)
            value = next(children)
            if name in comments.FORMULA_KEYS:
                value = comments.without_folded_comments(value)
            if name == "<<" and isinstance(value.value, dict):
                merged |= value.value
            else:
                found[name] = value._replace(key=key.place)
        return merged | found
