"""The built-in ops: the package `generated`, as installed, under the name `opgen.ops`."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from opgen import resources

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


def _replace_this_module() -> None:
    spec = importlib.util.spec_from_file_location(__name__, resources.GENERATED / "__init__.py")
    assert spec and spec.loader
    package = importlib.util.module_from_spec(spec)
    # This module's spec tells other threads, and forked children, that the import is under way.
    package.__spec__ = __spec__
    sys.modules[__name__] = package
    spec.loader.exec_module(package)
    package.__spec__ = spec


_replace_this_module()
