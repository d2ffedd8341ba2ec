"""Lets timm, spandrel and ultralytics import beside PyTorch's CPU build, which torchvision may not fit.

They import torchvision for their loading of pictures, and the networks use none of it.
"""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

_SUBMODULES = ("transforms", "functional", "ops", "models", "datasets")
_real_version = importlib.metadata.version


def import_without_torchvision(name: str) -> ModuleType:
    """If torchvision is not installed, an empty package takes its place for the rest of the process."""
    if not importlib.util.find_spec("torchvision"):
        sys.meta_path.insert(0, _Finder())
        importlib.metadata.version = _version
    return importlib.import_module(name)


class _AnyAttribute(type):
    def __getattr__(cls, name: str) -> str:
        if name.startswith("__"):
            raise AttributeError(name)
        return name


class _Empty(ModuleType):
    __version__ = "0.28.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _SUBMODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        return _AnyAttribute(name, (nn.Module,), {})


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "torchvision" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Empty(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _version(name: str) -> str:
    """Only ultralytics insists on a version. Others that found one would go on to use the package."""
    asks_in_ultralytics = "ultralytics" in sys._getframe(1).f_code.co_filename
    return _Empty.__version__ if name == "torchvision" and asks_in_ultralytics else _real_version(name)
