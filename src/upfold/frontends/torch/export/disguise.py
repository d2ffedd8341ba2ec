"""Lets a free size pass for an `int` in a module's own code, as it would be in eager mode."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from upfold.frontends.torch import traced

_PLAIN_TYPES = dict(zip(traced.SYMBOLS, (int, float, bool), strict=True))
PYTORCH, _FRONT_END = (os.path.dirname(module.__file__ or "") + os.sep for module in (torch, traced))
_ASK_FOR_OTHERS = {*sys.stdlib_module_names, "sympy"}


def is_own_code(filename: str) -> bool:
    """Whether it is the module's, and not that of PyTorch or of this front end."""
    return not filename.startswith((PYTORCH, _FRONT_END))


@contextmanager
def plain_sizes() -> Iterator[None]:
    own_round = torch.SymInt.__round__  # which ignores the digits
    torch.SymInt.__round__ = lambda n, digits=None: round(int(n), digits) if digits else n  # type: ignore[method-assign]
    for kind in _PLAIN_TYPES:
        kind.__getattribute__ = _attribute  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.SymInt.__round__ = own_round  # type: ignore[method-assign]
        for kind in _PLAIN_TYPES:
            del kind.__getattribute__


def _attribute(number: Any, name: str) -> Any:
    """`isinstance`, `match` and `singledispatch` all ask for `__class__`."""
    if name == "__class__":
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _ASK_FOR_OTHERS:
            frame = frame.f_back
        if is_own_code(frame.f_code.co_filename):
            return _PLAIN_TYPES[type(number)]
    return object.__getattribute__(number, name)
