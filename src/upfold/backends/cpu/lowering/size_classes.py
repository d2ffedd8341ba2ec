"""The size that a convolution's method is chosen for. It stands for a whole class of sizes.

A method has kernels and packed weights of its own, so a network tells sizes apart only where another method
would pay: never for a pointwise layer with enough pixels, to which no transform applies. The class follows
from the size alone, so a result never depends on the calls before it.
"""

from functools import lru_cache
from math import prod

from upfold.backends.axes import Box, as_box
from upfold.support.types import Shape

# Below this, large tiles are mostly waste. Far above it, the methods for few pixels took 1.6 times as long.
_MANY_PIXELS = 200
_FULL_TILES = 32  # pixels, from which on a register tile's rows are well used
_LARGE_BATCH = 16


def close_size(shape: Shape, pointwise: bool, fixed: tuple[bool, ...]) -> Box:
    """For lone layers and fixed sizes: small sizes exactly, because tiles must fit them; large ones as a
    multiple of every tile. It never rounds up, so a method may count on rows being this long.
    """
    batch, *spatial, channels = as_box(shape)
    sizes = [max(n, 1) if n <= 64 else 60 << min((n // 60).bit_length() - 1, 7) for n in spatial]
    return (min(1 << max(batch, 1).bit_length() - 1, _LARGE_BATCH), *sizes, channels)


def batch_class(shape: Shape, pointwise: bool, fixed: tuple[bool, ...]) -> Box:
    """For a network in which only the batch is free."""
    any_batch = pointwise and prod(shape[2:]) >= _FULL_TILES
    return close_size((_LARGE_BATCH, *shape[1:]) if any_batch else shape, pointwise, fixed)


@lru_cache(maxsize=256)
def rough_size(shape: Shape, pointwise: bool, fixed: tuple[bool, ...]) -> Box:
    """For a network with other free sizes: one pixel, few or many. Tiles still suit `fixed` spatial axes."""
    count, axes = prod(shape[2:]), len(shape) - 2
    few = count < _MANY_PIXELS and not pointwise
    side = 1 if count == 1 else (120, 12, 6)[axes - 1] if few else (3840, 120, 24)[axes - 1]
    close = close_size(shape, pointwise, fixed)[-axes - 1 : -1]
    sides = [n if is_fixed and not pointwise else side for n, is_fixed in zip(close, fixed, strict=True)]
    return (1, *[1] * (3 - axes), *sides, shape[1])
