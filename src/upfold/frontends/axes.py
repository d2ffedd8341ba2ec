"""Axis numbers as files write them."""

from upfold.frontends.refusals import Malformed


def positive_axes(axes: list[int], rank: int) -> list[int]:
    """`axes` counted from the front."""
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise Malformed(f"axes must be distinct and lie in [{-rank}, {rank}), got {axes}")
    return [axis % rank for axis in axes]
