"""Where the templates, the built-in opdefs and their generated package lie."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries the three folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

TEMPLATES = _ROOT / "templates"
OPDEFS = _ROOT / "opdefs"
GENERATED = _ROOT / "generated"
# The headers in templates/cuda that the CPU uses too.
SHARED_HEADERS = ("hooks.cuh", "twofold.cuh", "tails.cuh")
