"""Axes and their sizes, as files write them."""

from typing import Any

from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.dims import Dims, Size
from upfold.ir.values import Value
from upfold.support.errors import Error


def positive_axes(axes: list[int], rank: int) -> list[int]:
    """`axes` counted from the front."""
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise Malformed(f"axes must be distinct and lie in [{-rank}, {rank}), got {axes}")
    return [axis % rank for axis in axes]


def positive_axis(axis: int, rank: int) -> int:
    return positive_axes([axis], rank)[0]


def check_size(b: Builder, size: Size, wanted: Size, message: str, *details: Any) -> None:
    """Requires two sizes to be equal. If no input could make them so, the file is malformed."""
    try:
        b.require.equal(size, wanted, message, *details)
    except Error as error:
        raise Malformed(str(error)) from None


def check_broadcasts(b: Builder, term: Value, to: Dims) -> None:
    """Where the specification lets only one of two operands grow."""
    complaint = ("cannot broadcast {} to {}", term.shape, to)
    b.require.at_least(len(to), term.rank, *complaint)
    for size, wanted in zip(term.shape[::-1], to[::-1], strict=False):
        b.require.broadcasts(size, wanted, *complaint)
