"""Keeps a copy of a module, to trace it at sizes for which its first trace does not hold."""

import logging
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from upfold.frontends.torch.export.disguise import is_own_code
from upfold.frontends.torch.export.importer import copy_of, import_module
from upfold.ir.conditions import branches
from upfold.runtime.signature import Imported
from upfold.support.errors import Error
from upfold.support.types import Shape

_ASSERTIONS = {"_assert", "_check_with"}  # in which `torch._assert` and `torch._check` raise


def retracing(
    module: torch.nn.Module, arguments: tuple[Any, ...], imported: Imported
) -> Callable[[Sequence[Shape]], Imported | None] | None:
    """None if tiles would have no use for it, or the module cannot be copied."""
    picture = max(imported.inputs, key=lambda info: len(info.shape))
    rank = len(picture.shape)
    # The copy takes memory, so models of tokens and classifiers go without.
    if picture.dtype.kind == "i" or all(len(info.shape) < min(rank, 3) for info in imported.outputs):
        return None
    fixed = sum(size is not None for size in picture.shape[1:])
    if fixed <= (rank > 2) and not branches(imported.graph.signature.conditions):
        return None
    try:
        module = copy_of(module)
    except Exception as error:  # its attributes may be anything
        logging.getLogger("upfold.torch").info("the module cannot be copied: %s", error)
        return None
    slots = tree_map_only((np.ndarray, torch.Tensor), lambda _: torch.empty(0), arguments)
    return partial(_import_at, module, slots, [getattr(torch, info.dtype.name) for info in imported.inputs])


def _import_at(
    module: torch.nn.Module, slots: tuple[Any, ...], dtypes: Sequence[torch.dtype], shapes: Sequence[Shape]
) -> Imported | None:
    """None if the module's own code refuses the shapes."""
    with FakeTensorMode():  # the picture may be larger than the memory
        tensors = iter([torch.empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)])
    try:
        return import_module(module, tree_map_only(torch.Tensor, lambda _: next(tensors), slots))
    except Error as error:
        frames = traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
        if frames and (is_own_code(frames[-1].filename) or frames[-1].name in _ASSERTIONS):
            return None
        raise Error(f"for inputs of shape {' and '.join(map(str, shapes))}, {error}") from error
