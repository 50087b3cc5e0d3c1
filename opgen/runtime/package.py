"""Makes a generated package import each op's module only when that op is asked for."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import cast


class _Package(ModuleType):
    __all__: list[str]

    def __setattr__(self, name: str, value: object) -> None:
        # Importing `generated.elu` binds the module here, where the function belongs.
        if isinstance(value, ModuleType) and name in self.__all__:
            value = getattr(value, name)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*self.__dict__, *self.__all__})


def _load(package: _Package, name: str) -> object:
    if name not in package.__all__:
        raise AttributeError(f"module {package.__name__!r} has no op {name!r}")
    stem = name.removesuffix("_grad")
    module = importlib.import_module(
        f".{stem if stem in package.__all__ else name}", package.__name__
    )
    setattr(package, name, function := getattr(module, name))
    return function


def load_lazily(package: str, names: Sequence[str]) -> None:
    module = sys.modules[package]
    module.__dict__["__all__"] = list(names)
    module.__class__ = _Package
    # In the module and not in its class, where it would slow the look-up of every loaded op.
    module.__dict__["__getattr__"] = functools.partial(_load, cast(_Package, module))
