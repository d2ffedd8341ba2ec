"""The converter for `interpolate`."""

from fractions import Fraction
from typing import Any

import numpy as np
from torch.fx import Node

from upfold.support.errors import Unsupported
from upfold.frontends.torch.builder import Builder
from upfold.frontends.torch.traced import fixed, formula, sizes
from upfold.ir.ops.resize import Mode, Resize

_MODES: dict[str, Mode] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
}


def interpolate(
    builder: Builder,
    node: Node,
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> str:
    if mode not in _MODES or antialias:
        raise Unsupported(f"mode {mode!r}, antialias={antialias}")
    axes = list(zip(sizes(input)[2:], sizes(node)[2:], strict=True))
    scale, wanted = None, None
    if scale_factor is not None and not recompute_scale_factor:
        given = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * len(axes)
        scale = tuple(map(builder.number, given))
    elif all(factors := [_whole_factor(old, new) for old, new in axes]):
        scale = tuple(factors)
    else:
        wanted = tuple(fixed(new) for _, new in axes)
    if mode == "nearest" and not (
        all(map(_is_exact_scale, scale)) if scale else all(_picks_exactly(*map(fixed, axis)) for axis in axes)
    ):
        raise Unsupported("positions that PyTorch rounds to other pixels")
    op = Resize.like_torch(len(axes), _MODES[mode], scale, wanted, bool(align_corners))
    return builder.append(op, [builder.tensor(input)])


def _whole_factor(old: Any, new: Any) -> int:
    """Zero unless the one size is always the same multiple of the other."""
    if isinstance(old, int) and isinstance(new, int):
        return 0 if new % old else new // old
    factor = formula((new / old).cancel())
    return factor if isinstance(factor, int) else 0


def _is_exact_scale(scale: float) -> bool:
    """PyTorch multiplies by the reciprocal in float32. That is harmless if it is whole, or not too small."""
    reciprocal = Fraction(float(np.float32(1 / scale)))
    product = reciprocal * Fraction(scale)
    return product >= 1 if scale == int(scale) else product == 1 and reciprocal.denominator == 1


def _picks_exactly(old: int, new: int) -> bool:
    outputs = np.arange(new)
    rounded = np.floor(outputs.astype(np.float32) * (np.float32(old) / np.float32(new)))
    return bool((rounded == outputs * old // new).all())
