"""Depth to space: spreads channels, ordered (z, y, x, channel), over blocks of pixels."""

from dataclasses import dataclass

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Numbers, Record
from upfold.backends.cpu.kernels.kernel import INTERLEAVED, Arguments, C, Kernel, N, X, Y, Z, copy_run


class UnstackRecord(Record):
    block = Numbers(4)
    crop = Numbers(4)  # how many pixels of the first block lie before the output's start


@dataclass(frozen=True)
class Unstack(Kernel):
    """The box must hold all channels."""

    narrow: int  # the elements in one row of a block, if they fit in a vector, or else 0

    def emit(self, k: Builder, arguments: Arguments) -> None:
        record, output, source = UnstackRecord(k, arguments.record), arguments.output, arguments.source
        block, crop, channels = list(record.block), record.crop, output.length(C)
        lo, hi = output.lo[X] + crop[X], output.hi[X] + crop[X]
        # Whole rows of blocks move in one piece; the pixels before and after them move one by one.
        first = k.select(
            output.is_dense(INTERLEAVED, channels), lo.ceil_div(block[X]) * block[X], hi
        ).at_most(hi)
        last = (hi // block[X] * block[X]).at_least(first)
        first_block, block_count = first // block[X], (last - first) // block[X]
        pixel_step, source_step = output.stride[X], source.stride[X]
        with output.positions((N, Z, Y)) as position:
            z, y = (position[axis] + crop[axis] for axis in (Z, Y))
            channel = (z % block[Z] * block[Y] + y % block[Y]) * block[X] * channels
            row = (
                source.address_at({N: position[N], Z: z // block[Z], Y: y // block[Y]})
                + channel * source.item
            )
            target = output.address_at(position | {X: k.integer(0) - crop[X]})
            for span in ((lo, first), (last, hi)):
                with k.loop(*span) as x:
                    pixel = row + (x // block[X] * source_step + x % block[X] * channels * source.item)
                    copy_run(source, output, pixel, target + x * pixel_step, channels)
            ends = [target + first * pixel_step, row + first_block * source_step]
            with k.loop(0, block_count, 1, ends):
                copy_run(source, output, ends[1], ends[0], self.narrow or block[X] * channels)
                ends[:] = [ends[0] + block[X] * pixel_step, ends[1] + source_step]
