"""Depth to space: spreads channels, ordered (z, y, x, channel), over blocks of pixels."""

from dataclasses import dataclass

from upfold.backends.axes import NHWC, C, N, X, Y, Z
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Numbers, Record
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, copy_run, for_moving, vectors_between
from upfold.backends.cpu.kernels.shuffles import gather
from upfold.backends.cpu.llvm.values import Pointer


class UnstackRecord(Record):
    block = Numbers(4)
    crop = Numbers(4)  # how many pixels of the first block lie before the output's start


@dataclass(frozen=True)
class Unstack(Kernel):
    """The box must hold all channels."""

    narrow: int  # the elements in one row of a block, if they fit in a vector, or else 0
    depth: int  # the elements in a whole block, if they are few enough to be shuffled, or else 0

    def emit(self, k: Builder, arguments: Arguments) -> None:
        record, output, source = UnstackRecord(k, arguments.record), arguments.output, arguments.source
        block, crop, channels = list(record.block), record.crop, output.length(C)
        lo, hi = output.lo[X] + crop[X], output.hi[X] + crop[X]
        # Whole rows of blocks move in one piece; the pixels before and after them move one by one.
        first = k.select(output.is_dense(NHWC, channels), lo.ceil_div(block[X]) * block[X], hi).at_most(hi)
        last = (hi // block[X] * block[X]).at_least(first)
        first_block, block_count = first // block[X], (last - first) // block[X]
        pixel_step, source_step = output.stride[X], source.stride[X]
        block_step = block[X] * pixel_step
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
            start, end = row + first_block * source_step, target + first * pixel_step
            by_vectors = k.integer(0, "i1")
            if self.depth:
                by_vectors = (block_count >= k.lanes) & source_step.equals(self.depth * source.item)
                with k.when(by_vectors), vectors_between(k, k.integer(0), block_count, k.lanes) as index:
                    self._move_blocks(source, output, start + index * source_step, end + index * block_step)
            with k.when(~by_vectors), k.loop(0, block_count) as index:
                origin = start + index * source_step
                copy_run(source, output, origin, end + index * block_step, self.narrow or block[X] * channels)

    def _move_blocks(self, source: View, output: View, origin: Pointer, target: Pointer) -> None:
        """Moves one row of as many blocks as a vector has lanes."""
        lanes, (source, output) = source.k.lanes, for_moving(source, output)
        picks = [block * self.depth + i for block in range(lanes) for i in range(self.narrow)]
        length = picks[-1] + 1
        vectors = [source.load(origin + at * source.item, length - at) for at in range(0, length, lanes)]
        for at in range(0, len(picks), lanes):
            output.store(target + at * output.item, gather(vectors, picks[at : at + lanes]))
