"""Computes directly those pixels of a Winograd convolution's suspect tiles that may be inaccurate.

A pixel's fate depends only on the inputs of its own tile, and so not on the box.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from upfold.backends.axes import SPATIAL, N, X, Y, Z
from upfold.backends.cpu.codegen.builder import FLOAT, WORD, Builder, Carry
from upfold.backends.cpu.codegen.records import Address, Number, Numbers, Record, Single
from upfold.backends.cpu.codegen.values import Float, Int, Pointer
from upfold.backends.cpu.kernels.correlation import Chunk
from upfold.backends.cpu.kernels.epilogue import Epilogue
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, vectors_between
from upfold.backends.cpu.kernels.long_sums import LongSums
from upfold.backends.cpu.kernels.range_watch import Bounds
from upfold.backends.cpu.kernels.shuffles import across_lanes
from upfold.backends.cpu.kernels.winograd_space import Suspect, Workspace

# So many pixels share each load of weights. Each takes a general register.
ROWS = 8
_LARGEST = float(np.finfo(np.float32).max)


class TilePixel(Record):
    row = Number()
    column = Number()
    share = Single()  # of the tile's error


class Phase(Record):
    """The columns of one output pixel, and the taps that it has, the strongest first.

    Stacked phases come after one without columns, which has the least of their sizes. A tile that passes
    that one needs no more tests.
    """

    first = Number()
    stop = Number()
    taps = Address()  # a `Chunk` for each
    tap_count = Number()
    sizes = Address()  # for each tap and vector of channels, the factors on the inputs' sizes
    weights = Address()  # (tap, channel, column)


class _Pixel(Record):
    position = Numbers(4)
    start = Single()  # what its sums start from


@dataclass(frozen=True)
class Repair(Kernel):
    input_width: int  # channels at a time
    output_width: int
    formula: Formula

    def emit(self, k: Builder, arguments: Arguments) -> None:
        space = Workspace(k, arguments)
        bounds = Bounds(k, space.record.bounds)
        with k.when(space.header.suspect_count > 0), k.repeat(0, bounds.phase_count) as index:
            phase = Phase.at(k, bounds.phases, index)
            # The products have been used, and their place takes two lists, which grow from its ends.
            front = space.products() + space.first * FLOAT
            size = space.header.tile_count * space.product_row
            ends = [k.integer(0), size]
            with k.repeat(0, space.header.suspect_count, 1, ends) as number:
                tile = space.suspect(number)
                with (
                    k.when(index.equals(0) | (tile.failed > 0), ends),
                    self._doubtful_pixels(k, arguments, space, tile, ends) as (position, error),
                ):
                    total = self._window_size(k, arguments, space, phase, position, error)
                    with k.when(~(error < total), ends):
                        tile.failed = 1
                        _list_pixel(k, front, ends, position, total)
            with k.when(phase.first < phase.stop), k.repeat(0, 2) as turn:
                first, stop, taps = (
                    k.select(turn.equals(0), *pair)
                    for pair in ((k.integer(0), ends[1]), (ends[0], size), (phase.tap_count, k.integer(0)))
                )
                with k.loop(first, stop, ROWS * _Pixel.size) as at:
                    count = ((stop - at) // _Pixel.size).at_most(ROWS)
                    self._redo(k, arguments, space, phase, front + at, count, taps)

    @contextmanager
    def _doubtful_pixels(
        self, k: Builder, arguments: Arguments, space: Workspace, tile: Suspect, carry: Carry
    ) -> Iterator[tuple[dict[int, Int], Float]]:
        """Loops over the box's pixels that their tile's probes do not vouch for, with the error of each."""
        record, bounds = space.record, Bounds(k, space.record.bounds)
        carry.append(k.integer(0))
        with k.until_done(carry) as again:
            number = carry.pop()
            pixel = TilePixel.at(k, bounds.pixels, number)
            error = tile.error * pixel.share
            doubtful = wanted = ~(error < tile.least)
            position = {N: tile.corner[N], Z: tile.corner[Z]}
            for axis, place in ((Y, pixel.row), (X, pixel.column)):
                position[axis] = tile.corner[axis] + place * record.spacing[axis]
                wanted &= arguments.output.holds(axis, record.output_index(axis, position[axis]))
            with k.when(wanted, carry):
                yield position, error
            carry.append(number + 1)
            again.append(doubtful & (carry[-1] < bounds.pixel_count))
        carry.pop()

    def _window_size(
        self,
        k: Builder,
        arguments: Arguments,
        space: Workspace,
        phase: Phase,
        position: dict[int, Int],
        enough: Float,
    ) -> Float:
        """A lower bound on the layer on absolute values. It stops at the tap that takes it past `enough`."""
        source, zero = arguments.source, k.constant(0)
        state: Carry = [zero.lane(0), phase.sizes, k.integer(0)]
        with k.when(phase.tap_count > 0, state), k.until_done(state) as again:
            inputs = _input(k, arguments, space, position, Chunk.at(k, phase.taps, state[2]))
            sums: Carry = [zero, state[1]]
            with vectors_between(k, k.integer(0), space.record.channels, self.input_width, sums) as channel:
                size = source.load(inputs + channel * source.item, self.input_width).apply("fabs")
                # An infinity is left to the products: here it may meet a factor of zero that is no weight's.
                term = size * k.load(sums[1])
                term = k.select(k.constant(_LARGEST) < size, size, term)
                sums[:] = [sums[0] + term, sums[1] + k.lanes * FLOAT]
            total = state[0] + across_lanes(sums[0], Float.__add__).lane(0)
            state[:] = [total, sums[1], state[2] + 1]
            again.append(~(enough < total) & ~total.is_nan() & (state[2] < phase.tap_count))
        result: Float = state[0]
        return result

    def _redo(
        self,
        k: Builder,
        arguments: Arguments,
        space: Workspace,
        phase: Phase,
        pixels: Pointer,
        count: Int,
        taps: Int,
    ) -> None:
        """Computes `count` listed pixels from the first `taps` taps."""
        record, source, width = space.record, arguments.source, self.output_width
        epilogue, vector_bytes = Epilogue(k, arguments, self.formula, integer=False), k.lanes * FLOAT
        views = epilogue.views
        results, targets = k.local(ROWS * vector_bytes), k.local(ROWS * len(views) * WORD)
        starts = k.local(ROWS * FLOAT)
        with k.repeat(0, ROWS) as row:
            pixel = _Pixel.at(k, pixels, row.at_most(count - 1))
            position = {axis: pixel.position[axis] for axis in (N, *SPATIAL)}
            k.write(starts + row * FLOAT, pixel.start)
            with k.loop(0, taps) as tap:
                address = _input(k, arguments, space, position, Chunk.at(k, phase.taps, tap))
                k.write(space.tables + (tap * ROWS + row) * WORD, address)
            position |= {axis: record.output_index(axis, position[axis]) for axis in SPATIAL}
            for i, view in enumerate(views):
                k.write(targets + (i * ROWS * WORD) + row * WORD, view.address_at(position))

        def broadcast(address: Pointer) -> Float:
            if source.dtype == "float32":
                return k.broadcast(address)
            return source.load(address, 1).shuffle([0] * k.lanes)

        row_bytes = (phase.stop - phase.first) * FLOAT
        with vectors_between(
            k, phase.first.at_least(space.first), phase.stop.at_most(space.stop), width
        ) as column:
            state: Carry = [k.broadcast(starts + row * FLOAT) for row in range(ROWS)]
            state.append(phase.weights + (column - phase.first) * FLOAT)
            long_sums = LongSums(k, ROWS, long=True)
            with k.loop(0, taps * (ROWS * WORD), ROWS * WORD, state) as entry:
                rows = [k.load_pointer(space.tables + entry + row * WORD) for row in range(ROWS)]
                with (
                    long_sums.blocks(
                        k.integer(0), record.channels * source.item, source.item, state
                    ) as block,
                    k.repeat(*block, source.item, state) as offset,
                ):
                    weights = k.load(state[-1], width)
                    for i, inputs in enumerate(rows):
                        state[i] = state[i].plus_product(broadcast(inputs + offset), weights)
                    state[-1] += row_bytes
            long_sums.finish(state)
            for i, total in enumerate(state[:-1]):
                k.store(results + i * vector_bytes, total)
            channel = record.out_channel + column
            bias = k.load(record.bias + channel * FLOAT, width)
            with k.repeat(0, count) as row:
                addresses = [k.load_pointer(targets + (row + i * ROWS) * WORD) for i in range(len(views))]
                total = k.load(results + row * vector_bytes) + bias
                epilogue.store([[total]], width, channel, lambda _: addresses)


def _list_pixel(k: Builder, lists: Pointer, ends: list[Int], position: dict[int, Int], total: Float) -> None:
    """A window of zeros, or one with a NaN, needs no products. It goes to the back."""
    zero = k.constant(0).lane(0)
    multiplies = zero < total
    entry = _Pixel(k, lists + k.select(multiplies, ends[0], ends[1] - _Pixel.size))
    for axis, at in position.items():
        entry.position[axis] = at
    entry.start = k.select(multiplies, zero, total)
    step = multiplies.resized("i64") * _Pixel.size
    ends[:] = [ends[0] + step, ends[1] + step - _Pixel.size]


def _input(
    k: Builder, arguments: Arguments, space: Workspace, position: dict[int, Int], tap: Chunk
) -> Pointer:
    """The group's channels of the pixel that a tap reads, or zeros."""
    record, source = space.record, arguments.source
    at = {axis: position[axis] * record.in_step[axis] + tap.start[axis] for axis in SPATIAL}
    exists = source.holds(Z, at[Z]) & source.holds(Y, at[Y]) & source.holds(X, at[X])
    address = k.select(exists, source.address_at({N: position[N], **at}), record.zeros)
    return address + record.in_channel * source.item
