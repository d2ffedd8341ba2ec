"""Resizing, and padding that repeats the input: mostly one stage for each axis."""

from functools import partial
from typing import NamedTuple

from upfold.backends.axes import C, Order, X, tensor_axes
from upfold.backends.cpu.kernels.resample import Resample, blending_table, picking_table
from upfold.backends.cpu.lowering.basic import Source, resample_stage, shift_stage
from upfold.backends.cpu.stage import SAME_BOX, Footprint, Input, Stage, Table, all_of
from upfold.backends.cpu.target import Target
from upfold.backends.derived import Derived
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.resize import Resize
from upfold.ir.values import Value
from upfold.support.integers import ceil_div
from upfold.support.types import Array, Shape

_RUN = 8  # a footprint's slope is a fraction with this denominator, rounded up


class ResizedAxis(NamedTuple):
    axis: int
    advance: int  # the most inputs that `_RUN` more outputs take


def resized_axes(op: Resize, shape: Shape) -> tuple[ResizedAxis, ...]:
    return tuple(
        ResizedAxis(axis, ceil_div(_RUN * s.step, s.denominator)) for axis, s in op.changed_axes(shape)
    )


def resize_stage(
    op: Resize,
    axes: tuple[ResizedAxis, ...],
    x: Value,
    shape: Shape,
    order: Order,
    target: Target,
) -> Stage:
    places = tensor_axes(len(shape))
    channels_change = any(places[axis] == C for axis, _ in axes)
    channels = shape[1] if order[-1] == C and not channels_change else target.lanes

    def turn(resized: ResizedAxis) -> tuple[bool, int]:
        """Shrink first and grow last, so that the costly innermost axis has the least to do."""
        depth = order.index(places[resized.axis])
        return (False, depth) if resized.advance > _RUN else (True, -depth)

    # The formula for integers goes from the last axis to the first, in either layout.
    ordered = sorted(axes, key=turn) if x.dtype.startswith("float") or op.mode == "nearest" else axes[::-1]
    groups = [[resized] for resized in ordered]
    # A second stage pays only if its long runs make up for short ones in the first, or repeat them often.
    if op.mode == "nearest" and (order[-1] != C or channels >= 2 * target.lanes):
        together = [resized for resized in ordered if resized.advance >= _RUN // 3]
        groups = [together, *([resized] for resized in ordered if resized not in together)]

    source: Source = x
    for group in filter(None, groups):
        reach, tables = list(SAME_BOX), {}
        for axis, advance in sorted(group, key=lambda resized: order.index(places[resized.axis])):
            place = places[axis]
            table = tables[place] = Table(Derived(_resize_table, (op, x.shape, axis)))
            # Stages that feed this one may need whole vectors of channels.
            reach[place] = (
                all_of(shape[1]) if place == C else Footprint(_RUN, advance, 0, advance + 2, table=table)
            )
        narrow = channels if place == X and channels < target.lanes else 0
        kernel = Resample(order, tuple(tables), op.mode == "linear", narrow)
        description = f"{op.mode} resize of axes {sorted(axis for axis, _ in group)}"
        source = resample_stage(
            Input(source, tuple(reach)), list(tables.values()), kernel, description, target
        )
    return source if isinstance(source, Stage) else shift_stage(Input(source, SAME_BOX), order, target)


def repeat_padding_stage(op: Pad, x: Value, order: Order, target: Target) -> Stage:
    """Pads one axis. Its table turns back, so the whole input must exist."""
    (axis,) = op.axes
    table = Table(Derived(_padding_table, (op, x.shape[axis], axis)))
    kernel = Resample(order, (tensor_axes(x.rank)[axis],), linear=False)
    return resample_stage(Input(x), [table], kernel, f"{op.mode} padding of axis {axis}", target)


def _resize_table(op: Resize, shape: Shape, axis: int) -> Array:
    size, taps = 0 if 0 in shape else op.sampling(shape, axis).size, partial(op.taps, shape, axis)
    return (
        blending_table(size, taps)
        if op.mode == "linear"
        else picking_table(size, lambda part: taps(part).first)
    )


def _padding_table(op: Pad, size: int, axis: int) -> Array:
    indices = op.taps(size, axis).first
    return picking_table(len(indices), indices.__getitem__)
