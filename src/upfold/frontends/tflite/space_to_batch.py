"""SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND. Around a convolution, they are its dilation."""

from math import prod

from upfold.frontends.tflite.convolution import convolution
from upfold.frontends.tflite.elementwise import check_same_scale
from upfold.frontends.tflite.movement import Pads, held_zero, padded, read_pads
from upfold.frontends.tflite.operation import Operation
from upfold.frontends.tflite.windows import sliding_windows
from upfold.ir.builder import Builder
from upfold.ir.composites.shaping import squeeze, unsqueeze
from upfold.ir.values import Value
from upfold.support.errors import Error

_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")


def space_to_batch(b: Builder, op: Operation) -> Value:
    x, (blocks, pads) = op.operand(0), _settings(b, op)
    check_same_scale(op, 0)
    batch, *sizes, channels = (x := padded(b, x, pads, held_zero(op.output))).shape
    for size, block in zip(sizes, blocks, strict=True):
        b.require.equal(size % block, 0, "shape {} does not split into blocks of {}", x.shape, tuple(blocks))
    counts = [size // block for size, block in zip(sizes, blocks, strict=True)]
    split = b.reshape(x, (batch, *(n for pair in zip(counts, blocks, strict=True) for n in pair), channels))
    last = split.rank - 1
    phases = b.transpose(split, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return b.reshape(phases, (prod(blocks) * batch, *counts, channels))


def batch_to_space(b: Builder, op: Operation) -> Value:
    x, (blocks, crops) = op.operand(0), _settings(b, op)
    if dilated := _as_dilation(b, op, blocks, crops):
        return dilated
    (batch, *counts, channels), axes = x.shape, len(blocks)
    phases = b.reshape(x, (*blocks, batch // prod(blocks), *counts, channels))
    order = (axes, *(n for axis in range(axes) for n in (axes + 1 + axis, axis)), phases.rank - 1)
    sizes = [count * block for count, block in zip(counts, blocks, strict=True)]
    whole = b.reshape(b.transpose(phases, order), (batch // prod(blocks), *sizes, channels))
    return padded(b, whole, tuple((-before, -after) for before, after in crops))


def _settings(b: Builder, op: Operation) -> tuple[list[int], Pads]:
    """The blocks of the spatial axes, and the padding or cropping of every axis."""
    if (rank := op.value(0).rank) < 3:
        raise Error(f"it needs a tensor of at least 3 axes, got shape {op.value(0).shape}")
    if min(blocks := op.integers(1, "blocks", rank - 2)) < 1:
        raise Error(f"its blocks must be at least 1, got {blocks}")
    return blocks, ((0, 0), *read_pads(b, op, 2, rank - 2), (0, 0))


def _as_dilation(b: Builder, op: Operation, blocks: list[int], crops: Pads) -> Value | None:
    """If the input is a plain correlation of each phase of a tensor, the dilated one of that tensor."""
    layer, unit_axis = _before_reshapes(op)
    if not layer or layer.name not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return None
    if any(w.stride > 1 or w.padding != (0, 0) for w in sliding_windows(layer.options, (1, 1))):
        return None
    first, same_axis = _before_reshapes(layer)
    if not first or first.name != "SPACE_TO_BATCH_ND" or unit_axis != same_axis:
        return None
    first_blocks, pads = _settings(b, first)
    if first_blocks != blocks:
        return None
    # Converters pad up to whole blocks and crop that again, so the difference does not depend on the size.
    net = tuple((p - c, q - d) for (p, q), (c, d) in zip(pads, crops, strict=True))
    x = unsqueeze(b, padded(b, first.operand(0), net, held_zero(first.output)), unit_axis)
    spacing = iter(blocks)
    y = convolution(b, layer, x, tuple(1 if axis in unit_axis else next(spacing) for axis in (1, 2)))
    return squeeze(b, y, unit_axis)


def _before_reshapes(op: Operation) -> tuple[Operation | None, list[int]]:
    """What makes the first input, or else the tensor that has only gained or lost a spatial axis of size 1.

    A convolution along one axis is written so. The list has that axis.
    """
    if not (maker := op.maker(0)) or maker.name not in _RESHAPES:
        return maker, []
    short, long = sorted((op.value(0).shape, maker.value(0).shape), key=len)
    axes = [axis for axis in (1, 2) if len(short) == 3 and (*short[:axis], 1, *short[axis:]) == long]
    return maker.maker(0) if axes else None, axes[:1]
