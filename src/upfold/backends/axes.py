"""The five axes that every tensor has inside a back end, and their orders in memory."""

from functools import lru_cache

from upfold.support.types import Shape

# Missing spatial axes have size 1.
N, Z, Y, X, C = AXES = range(5)
SPATIAL = (Z, Y, X)

# The axes from outermost to innermost in memory. The innermost is always contiguous.
# The names stand for any number of spatial axes.
Order = tuple[int, int, int, int, int]
NHWC: Order = (N, Z, Y, X, C)
NCHW: Order = (N, C, Z, Y, X)

# Sizes along (N, Z, Y, X, C).
Box = tuple[int, ...]


def tensor_axes(rank: int) -> tuple[int, ...]:
    """Which of the five axes each axis of a (batch, channels, *spatial) shape is."""
    return (N, C, *SPATIAL[5 - rank :]) if rank > 2 else SPATIAL[3 - rank :]


@lru_cache(maxsize=256)
def as_box(shape: Shape) -> Box:
    rank = len(shape)
    if rank > 2:
        return (shape[0], *(1,) * (5 - rank), *shape[2:], shape[1])
    return (*(1,) * (4 - rank), *shape, 1)


def pixels(box: Box) -> int:
    return box[0] * box[1] * box[2] * box[3]
