"""Makes a generated package import each op's module only when that op is asked for."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType


class _Package(ModuleType):
    __all__: list[str]

    def __getattr__(self, name: str) -> object:
        if name not in self.__all__:
            raise AttributeError(f"module {self.__name__!r} has no op {name!r}")
        stem = name.removesuffix("_grad")
        module = importlib.import_module(
            f".{stem if stem in self.__all__ else name}", self.__name__
        )
        setattr(self, name, function := getattr(module, name))
        return function

    def __setattr__(self, name: str, value: object) -> None:
        # Importing `generated.elu` binds the module here, where the function belongs.
        if isinstance(value, ModuleType) and name in self.__all__:
            value = getattr(value, name)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*self.__dict__, *self.__all__})


def load_lazily(package: str, names: Sequence[str]) -> None:
    module = sys.modules[package]
    module.__dict__["__all__"] = list(names)
    module.__class__ = _Package
