"""Ends a formula's comments where their lines end in the file, though YAML has joined the lines."""

from __future__ import annotations

import keyword
import re
from bisect import bisect_right
from collections import Counter
from itertools import pairwise

from opgen.language.source import Item

FORMULA_KEYS = ("forward", "backward", "require", "sets")

_STRING = "|".join(rf"{q}(?:(?!{q})[^\\]|\\.)*(?:{q})?" for q in ('"""', "'''", '"', "'"))
_STRING_OR_HASH = f"(?s){_STRING}|#"
_STARTS_AS_CODE = r"[-+*/%&|~<>=!,)\]]|\(?\w+(\s*,\s*\w+)*[\s,)]*[-+*/%&|]*=(?!=)"


def without_folded_comments(item: Item) -> Item:
    """The formula, or each of a list, with blanks for the comments that would hide code."""
    if isinstance(item.value, list):
        return item._replace(value=[without_folded_comments(each) for each in item.value])
    if not isinstance(text := item.value, str) or not item.line_ends:
        return item
    words = Counter(re.findall(r"\w+", "\n".join(item.place.source.lines)))
    ends = sorted({*item.line_ends, *(m.start() for m in re.finditer("[\r\n]", text)), len(text)})
    scan, chars, at = re.compile(_STRING_OR_HASH), list(text), 0
    while found := scan.search(text, at):
        start, at = found.span()
        if found[0] != "#":
            continue
        line = bisect_right(ends, start)
        while (at := ends[line]) < len(text) and text[at] != "\n":
            line += 1
            following = text[at : ends[line]]
            if following.strip() and not _is_prose(following.strip(), words):
                at += len(following) - len(following.lstrip())
                chars[start:at] = " " * (at - start)
                if start == 0 or chars[start - 1] == "\n":  # Blanks there would be an indent.
                    chars[at - 1] = "\n"
                break
    return item._replace(value="".join(chars), written=item.written or text)


def _is_prose(line: str, words: Counter[str]) -> bool:
    """Whether a line goes on with the comment above it, as when `yaml.dump` has wrapped that."""
    if lone := re.fullmatch(r"([^\W\d]\w*)([.,:;!?)]*)", line):
        return not keyword.iskeyword(lone[1]) and (words[lone[1]] == 1 or "." in lone[2])
    if re.match(_STARTS_AS_CODE, line):
        return False
    # Code never has two words in a row, unless one is a keyword.
    tokens = re.findall(r"\w+|\S", re.sub(f"{_STRING}|#.*", "''", line))
    plain = [token[-1].isalnum() and not keyword.iskeyword(token) for token in tokens]
    return any(map(all, pairwise(plain))) or bool(re.search(r"^[^#]*[^\W\d]\.$", line))
