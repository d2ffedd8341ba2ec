"""Packs a computed matrix into a panel of the dot tile, whatever its strides."""

from typing import NamedTuple

from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.shuffles import transpose
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT
from upfold.backends.cpu.llvm.values import Int, Pointer


class Side(NamedTuple):
    """One of a matrix's two axes."""

    length: Int
    stride: Int


def pack_panel(view: View, start: Pointer, steps: Side, columns: Side, panel: Pointer, pitch: int) -> None:
    """Writes float32 columns, `pitch` bytes for each step. It may fill up whole vectors both ways."""
    k, item = view.k, view.item
    in_rows, repeats = columns.stride.equals(item), columns.stride.equals(0)
    in_columns = steps.stride.equals(item) & ~in_rows
    with k.when(in_rows), k.loop(0, steps.length) as step, k.repeat(0, columns.length, k.lanes) as column:
        vector = view.load(start + (step * steps.stride + column * item), columns.length - column)
        k.store(panel + (step * pitch + column * FLOAT), vector)
    with (
        k.when(in_columns),
        k.repeat(0, columns.length, k.lanes) as column,
        k.loop(0, steps.length, k.lanes) as step,
    ):
        places = [(column + i).at_most(columns.length - 1) * columns.stride for i in range(k.lanes)]
        square = [view.load(start + step * item + place, steps.length - step) for place in places]
        for place in places:
            k.prefetch(start + step * item + place + 3 * CACHE_LINE, level=1)
        for i, vector in enumerate(transpose(square)):
            k.store(panel + (step * pitch + column * FLOAT) + i * pitch, vector)
    # A whole vector is stored for each element: the next overwrites all but its first lane.
    with (
        k.when(~(in_rows | in_columns)),
        k.loop(0, steps.length) as step,
        k.repeat(0, columns.length, k.select(repeats, k.integer(k.lanes), k.integer(1))) as column,
    ):
        element = view.load(start + (step * steps.stride + column * columns.stride), 1).lane(0)
        k.store(panel + (step * pitch + column * FLOAT), element.splat(k.lanes))


def panel_bytes(steps: int, pitch: int, lanes: int) -> int:
    """With the room that packing may fill."""
    return (steps + -steps % lanes + 1) * pitch
