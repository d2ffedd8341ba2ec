"""When PyTorch needs no copy of a tensor. Models hold these functions, so PyTorch is not imported here."""

from itertools import accumulate, pairwise
from operator import mul

from upfold.support.types import Shape


def is_viewable(shape: Shape, strides: Shape, new_shape: Shape) -> bool:
    """Neighbouring axes must follow each other in memory, unless the new shape keeps them apart."""
    borders = set(accumulate(reversed(new_shape), mul))
    axes = [(size, stride) for size, stride in zip(shape[::-1], strides[::-1], strict=True) if size != 1]
    counts = accumulate((size for size, _ in axes), mul)
    return all(
        outer == size * stride or count in borders
        for ((size, stride), (_, outer)), count in zip(pairwise(axes), counts, strict=False)
    )


def is_dense(shape: Shape, strides: Shape, channels_last: bool) -> bool:
    order, count = range(len(shape)), 1
    for axis in reversed([0, *order[2:], 1] if channels_last else order):
        if shape[axis] != 1 and strides[axis] != count:
            return False
        count *= shape[axis]
    return True
