"""Places in an opdef file, and the error that points at one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Source(NamedTuple):
    path: str
    lines: Sequence[str] = ()


class Place(NamedTuple):
    source: Source
    line: int = 0  # both count from 0
    column: int = 0

    def __str__(self) -> str:
        return f"{self.source.path}:{self.line + 1}:{self.column + 1}"

    @property
    def text(self) -> str:
        lines = self.source.lines
        return lines[self.line] if self.line < len(lines) else ""


class Item(NamedTuple):
    """A YAML value and where it stands. Scalars stay text: their key decides what they mean."""

    value: str | list[Item] | dict[str, Item] | None
    place: Place
    key: Place  # where its key stands, in a map
    style: str = ""  # YAML's: "|", ">", a quote, or "" for plain
    line_ends: tuple[int, ...] = ()  # in a text with a `#`, where the file's lines end
    written: str = ""  # the text, where `value` has blanks for some of its comments

    def locate(self, line: int, column: int) -> Place:
        """The place in the file of a position in this scalar, which YAML may have refolded."""
        assert isinstance(self.value, str)
        lines = self.value.split("\n")
        line = min(line, len(lines) - 1)
        offset = sum(len(each) + 1 for each in lines[:line]) + min(column + 1, len(lines[line]))
        wanted = [char for char in (self.written or self.value)[:offset] if not char.isspace()]
        source, row, start = self.place
        if self.style in ("|", ">"):
            row, start = row + 1, 0
        elif self.style:
            start += 1
        found, matched = self.place, 0
        for at in range(row, len(source.lines)):
            for offset, char in enumerate(source.lines[at][start:], start):
                if matched < len(wanted) and char == wanted[matched]:
                    found, matched = Place(source, at, offset), matched + 1
            if matched == len(wanted):
                break
            start = 0
        past_the_end = wanted and not lines[line][column : column + 1].strip()
        return found._replace(column=found.column + 1) if past_the_end else found


class OpdefError(ValueError):
    """An opdef is wrong. The message gives `path:line:column: cause`, the line and a hint."""

    __module__ = "opgen"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def error(place: Place, cause: str, hint: str = "") -> OpdefError:
    report = [_printable(f"{place}: {cause[:400]}")]
    if text := place.text:
        start = max(place.column - 100, 0)
        report += [
            f"    {_printable(text[start : start + 160])}",
            " " * (4 + place.column - start) + "^",
        ]
    if hint:
        report.append(f"hint: {_printable(hint)}")
    return OpdefError("\n".join(report))
