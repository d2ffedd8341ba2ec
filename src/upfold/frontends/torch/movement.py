"""Converters for the operators that only move values."""

from collections.abc import Sequence
from typing import Any

from upfold.frontends.torch.arguments import Index, Ints
from upfold.frontends.torch.traced import fixed
from upfold.ir.builder import Builder
from upfold.ir.composites import shaping
from upfold.ir.dims import Dims, Size, less
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.pad import Pad, PadMode
from upfold.ir.values import Value
from upfold.support.errors import Unsupported

_PAD_MODES: dict[str, PadMode] = {
    "constant": "constant",
    "replicate": "edge",
    "reflect": "reflect",
    "circular": "wrap",
}


def same_values(b: Builder, input: Value, *arguments: Any, **keywords: Any) -> Value:
    """For copies and casts: the types in the trace say all that their arguments do."""
    return input


def reshape(b: Builder, input: Value, *arguments: Any, result: Dims, **keywords: Any) -> Value:
    return b.reshape(input, result)


def permute(b: Builder, input: Value, dims: Ints, *more: Any) -> Value:
    return b.transpose(input, [axis % input.rank for axis in (*dims, *map(fixed, more))])


def transpose(b: Builder, input: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(input.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return b.transpose(input, order)


def dropout(b: Builder, input: Value, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Value:
    if training:
        raise Unsupported("training=True")
    return input


def concatenate(b: Builder, tensors: Sequence[Value], dim: int = 0, *, axis: int | None = None) -> Value:
    return b.concat(tensors, (dim if axis is None else axis) % tensors[0].rank)


def pad(b: Builder, input: Value, pad: Dims, mode: str = "constant", value: float | None = None) -> Value:
    for amount in pad if mode != "constant" else ():
        b.require.at_least(amount, 0, "cropping in mode {!r}", mode)
    pairs = [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    op = Pad((*[(0, 0)] * (input.rank - len(pairs)), *pairs), _PAD_MODES[mode], value or 0.0)
    return b.add(op, input) if op.axes else input


def index(b: Builder, input: Value, key: Index) -> Value:
    axis, unnamed = 0, input.rank - sum(isinstance(item, slice) for item in key)
    for item in key:
        if item is None:
            input = shaping.unsqueeze(b, input, [axis])
        elif item is not ...:
            input = shaping.index_range(b, input, axis, item.start, item.stop, item.step)
        axis += unnamed if item is ... else 1
    return input


def narrow(b: Builder, input: Value, dim: int, start: Size, length: Size) -> Value:
    return b.slice(input, dim % input.rank, start + input.shape[dim] * less(start, 0), length)


def pixel_shuffle(b: Builder, input: Value, upscale_factor: int) -> Value:
    if input.rank != 4:
        raise Unsupported("other than four axes")
    return b.add(DepthToSpace(upscale_factor, channel_major=True), input)
