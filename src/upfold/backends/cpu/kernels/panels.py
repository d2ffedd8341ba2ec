"""Packs a computed matrix into a panel of the dot tile, whatever its strides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.shuffles import transpose
from upfold.backends.cpu.kernels.storage import round_to_bfloat16
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT
from upfold.backends.cpu.llvm.values import Int, Pointer


class Side(NamedTuple):
    """One of a matrix's two axes."""

    length: Int
    stride: Int


class Matrix(NamedTuple):
    """The rows of a product."""

    start: Pointer
    rows: Side
    words: Side

    def row_starts(self, count: int) -> list[Pointer]:
        """For a tile of `count` rows. Those past the end repeat the last."""
        return [self.start + (self.rows.length - 1).at_most(i) * self.rows.stride for i in range(count)]


def pack_panel(
    view: View, start: Pointer, steps: Side, columns: Side, panel: Pointer, pitch: Int | int
) -> None:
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
            k.store(panel + (step * pitch + column * FLOAT) + pitch * i, vector)
    # A whole vector is stored for each element: the next overwrites all but its first lane.
    with (
        k.when(~(in_rows | in_columns)),
        k.loop(0, steps.length) as step,
        k.repeat(0, columns.length, k.select(repeats, k.integer(k.lanes), k.integer(1))) as column,
    ):
        element = view.load(start + (step * steps.stride + column * columns.stride), 1).lane(0)
        k.store(panel + (step * pitch + column * FLOAT), element.splat(k.lanes))


def pair_steps(k: Builder, panel: Pointer, steps: Int, pitch: Int | int, small: bool = False) -> None:
    """Rounds a panel to bfloat16 in place, with two steps in each word. `small` values cannot overflow."""
    picks: list[int | None] = [lane + half for lane in range(k.lanes) for half in (0, k.lanes)]
    rounded = k.isa.to_bfloat16 if small else round_to_bfloat16
    with k.when((steps & 1) > 0), k.repeat(0, pitch, k.lanes * FLOAT) as at:
        k.store(panel + (steps * pitch + at), k.constant(0))
    with k.loop(0, (steps + 1 >> 1) * pitch, pitch) as start, _vectors(k, pitch) as offsets:
        for offset in offsets:
            even, odd = (rounded(k, k.load(panel + (start * 2 + offset) + step)) for step in (0, pitch))
            k.write(panel + (start + offset), even.shuffle(picks, odd))


@contextmanager
def _vectors(k: Builder, pitch: Int | int) -> Iterator[Sequence[Int | int]]:
    """The offsets of a step's vectors: unrolled, if their number is known."""
    if isinstance(pitch, int):
        yield range(0, pitch, k.lanes * FLOAT)
    else:
        with k.repeat(0, pitch, k.lanes * FLOAT) as at:
            yield [at]


def panel_bytes(steps: int, pitch: int, lanes: int) -> int:
    """With the room that packing may fill."""
    return (steps + -steps % lanes + 1) * pitch
