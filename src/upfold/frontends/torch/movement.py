"""Converters for the operators that only move values, or make them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from upfold.frontends.axes import positive_axes, positive_axis
from upfold.frontends.torch.arguments import Ints, Numbers, Promoted, Term
from upfold.frontends.torch.traced import fixed
from upfold.ir.builder import Builder
from upfold.ir.composites import positions, sampling, shaping
from upfold.ir.dims import Dims
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.frames import Frames
from upfold.ir.ops.pad import Pad, PadMode
from upfold.ir.ops.window import Window
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import DType

_PAD_MODES: dict[str, PadMode] = {
    "constant": "constant",
    "replicate": "edge",
    "reflect": "reflect",
    "circular": "wrap",
}

# Where a converter takes any arguments, the shape and type in the trace say all that they do.


def cast(b: Builder, input: Value, *arguments: Any, result_type: DType, **keywords: Any) -> Value:
    return b.cast(input, result_type)


def reshape(b: Builder, input: Value, *arguments: Any, result: Dims, **keywords: Any) -> Value:
    return b.reshape(input, result)


def expand(b: Builder, input: Value, *arguments: Any, result: Dims, **keywords: Any) -> Value:
    return b.broadcast(input, result)


def filled(
    number: int, b: Builder, *arguments: Any, result: Dims, result_type: DType, **keywords: Any
) -> Value:
    return b.broadcast(constant(number, result_type), result)


def full(b: Builder, size: Any, fill_value: Promoted, *, result: Dims, **keywords: Any) -> Value:
    """Also for the operators that take a tensor in place of the size."""
    return b.broadcast(fill_value, result)


def copy(b: Builder, input: Any, src: Promoted, non_blocking: Any = False, *, result: Dims) -> Value:
    return b.broadcast(src, result)


def new_full(
    b: Builder, input: Any, size: Any, fill_value: Promoted, *, result: Dims, **keywords: Any
) -> Value:
    return b.broadcast(fill_value, result)


def tensor(b: Builder, data: Numbers, *, result: Dims, **keywords: Any) -> Value:
    if len(data) > 1 and all(number.is_constant and not number.rank for number in data):
        return b.reshape(constant(np.array([number.array for number in data])), result)
    return b.reshape(b.concat([b.raise_rank(number, 1) for number in data], 0), result)


def arange(
    b: Builder, start: Promoted, end: Any = None, step: Term = 1, *, result: Dims, **keywords: Any
) -> Value:
    first = constant(0, start.dtype) if end is None else start
    return positions.arange(
        b, first, step if isinstance(step, Value) else constant(step, start.dtype), result[0]
    )


def permute(b: Builder, input: Value, dims: Ints, *more: Any) -> Value:
    return b.transpose(input, positive_axes([*dims, *map(fixed, more)], input.rank))


def transpose(b: Builder, input: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(input.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return b.transpose(input, order)


def dropout(b: Builder, input: Value, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Value:
    if training and p != 0:
        raise Unsupported("training=True")
    return input


def concatenate(b: Builder, tensors: Sequence[Value], dim: int = 0, *, result_type: DType) -> Value:
    return b.concat([b.cast(x, result_type) for x in tensors], positive_axis(dim, tensors[0].rank))


def stack(b: Builder, tensors: Sequence[Value], dim: int = 0, *, result_type: DType) -> Value:
    axis = positive_axis(dim, tensors[0].rank + 1)
    return shaping.stack(b, [b.cast(x, result_type) for x in tensors], axis)


def split(b: Builder, input: Value, amounts: Any, dim: int = 0, *, parts: Sequence[Dims]) -> list[Value]:
    axis = positive_axis(dim, input.rank)
    return shaping.split(b, input, axis, [shape[axis] for shape in parts])


def chunk(b: Builder, input: Value, chunks: Any, dim: int = 0, *, parts: Sequence[Dims]) -> list[Value]:
    return split(b, input, chunks, dim, parts=parts)


def split_with_sizes(
    b: Builder, input: Value, split_sizes: Any, dim: int = 0, *, parts: Sequence[Dims]
) -> list[Value]:
    return split(b, input, split_sizes, dim, parts=parts)


def unbind(b: Builder, input: Value, dim: int = 0, *, parts: Sequence[Dims]) -> list[Value]:
    return shaping.unstack(b, input, positive_axis(dim, input.rank), len(parts))


def roll(b: Builder, input: Value, shifts: Dims, dims: Ints | None = None) -> Value:
    if not dims:
        return b.reshape(roll(b, shaping.flatten(b, input, 0), shifts, [1]), input.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.shape[axis := positive_axis(dim, input.rank)]
        if isinstance(shift, int) and not isinstance(size, int):
            first = size - shift if shift > 0 else -shift  # a longer shift than the axis goes to PyTorch
        else:
            first = -shift % size
        if first != 0:
            input = b.concat(
                [b.slice(input, axis, first, size - first), b.slice(input, axis, 0, first)], axis
            )
    return input


def flip(b: Builder, input: Value, dims: Ints) -> Value:
    return shaping.flip(b, input, positive_axes([*dims], input.rank))


def repeat(b: Builder, input: Value, repeats: Dims) -> Value:
    return shaping.tile(b, b.raise_rank(input, len(repeats)), repeats)


def pad(b: Builder, input: Value, pad: Dims, mode: str = "constant", value: float | None = None) -> Value:
    for amount in pad if mode != "constant" else ():
        b.require.at_least(amount, 0, "cropping in mode {!r}", mode)
    pairs = [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    filling = 0.0 if value is None else value
    op = Pad((*[(0, 0)] * (input.rank - len(pairs)), *pairs), _PAD_MODES[mode], filling)
    return b.add(op, input) if op.axes else input


def unfold(b: Builder, input: Value, dimension: int, size: int, step: int) -> Value:
    axis = positive_axis(dimension, input.rank)
    frames = b.add(Frames(axis, Window(size, step)), input)
    return b.transpose(frames, (*range(axis + 1), *range(axis + 2, frames.rank), axis + 1))


def col2im(
    b: Builder,
    input: Value,
    output_size: Dims,
    kernel_size: Ints,
    dilation: Ints,
    padding: Ints,
    stride: Ints,
) -> Value:
    if input.rank != 3:
        raise Unsupported("other than three axes")
    windows = list(map(Window, kernel_size, stride, dilation, zip(padding, padding, strict=True)))
    return sampling.fold(b, input, output_size, windows)


def pixel_shuffle(b: Builder, input: Value, upscale_factor: int) -> Value:
    return b.add(DepthToSpace(upscale_factor, channel_major=True), _pictures(input))


def pixel_unshuffle(b: Builder, input: Value, downscale_factor: int) -> Value:
    return shaping.space_to_depth(b, _pictures(input), downscale_factor, channel_major=True)


def _pictures(x: Value) -> Value:
    if x.rank != 4:
        raise Unsupported("other than four axes")
    return x
