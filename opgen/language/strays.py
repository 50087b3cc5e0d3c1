"""Files in a folder of opdefs that look like opdefs, but are not read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from opgen.language import limits
from opgen.language.library import opdef_files

_MOST_FILES = 2000  # looked at in each subfolder, which may be a whole project
_YAML_NAME = r"(?i)\.(ya?ml|yam|ymal|yalm)\b"
_BACKUP_NAME = r"#?(.*?)(~|#|\.(bak|backup|old|orig|rej|save|sw[op]|tmp|~\d+~))"
_KEY = r"""(?m)(^|[{,])\s?[ \t]*["']?(inputs|outputs|forward)["']?[ \t]*:"""
_DOCUMENTS = (".md", ".rst", ".py", ".ipynb", ".html")  # which may quote an opdef


def strays(folder: Path) -> dict[Path, str]:
    """Each such file, with a message. Hidden files and backups of an opdef are not among them."""
    if not folder.is_dir():
        return {}
    read = {path.name for path in opdef_files(folder)}
    found = {}
    for path in sorted(folder.iterdir()):
        backup = re.fullmatch(_BACKUP_NAME, path.name)
        if path.name in read or path.name.startswith(".") or (backup and backup[1] in read):
            continue
        if os.path.isdir(path):
            for each in filter(_holds_an_opdef, islice(_files_below(path), _MOST_FILES)):
                found[each] = f"{each} is not read: an opdef must lie directly in {folder}"
        elif re.search(_YAML_NAME, path.name) or _holds_an_opdef(path):
            found[path] = f"{path} is not read: an opdef's name must end in .yaml or .yml"
    return found


def _files_below(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _holds_an_opdef(path: Path) -> bool:
    if path.suffix.lower() in _DOCUMENTS or not os.path.isfile(path):
        return False
    try:
        if path.stat().st_size > limits.FILE_BYTES:
            return False
        data = path.read_bytes()
    except OSError:
        return False
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "ignore"
    )
    return len({key for _, key in re.findall(_KEY, text)}) > 1
