"""Direct convolution on planar tensors, with pixels in the lanes.

It spares a channels-first layer its two conversions. Like `Direct` it checks no borders. Its stride along X
is 1, and each row of a box must fill a vector.
"""

from dataclasses import dataclass

from upfold.backends.axes import SPATIAL, C, N, X, Y, Z
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Address, Number
from upfold.backends.cpu.kernels.correlation import Chunk, Correlation
from upfold.backends.cpu.kernels.epilogue import Epilogue
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel
from upfold.backends.cpu.kernels.long_sums import LongSums
from upfold.backends.cpu.kernels.shuffles import transpose_flat
from upfold.backends.cpu.llvm.emitter import FLOAT, WORD, Carry
from upfold.backends.cpu.llvm.values import Float, Int, Pointer


class PlanarRecord(Correlation):
    weights = Address()  # for each block of channels: a step of biases, then one for each term
    depth = Number()
    partial_chunks = Number()  # how many come first, and lack some phases


@dataclass(frozen=True)
class Planar(Kernel):
    """The tile is `channels` x `phases` along X x `vectors` of pixels. `channels` divides a group's."""

    channels: int
    phases: int
    vectors: int
    formula: Formula
    lacking: int = 0  # how many of the last phases lack the first tap along X
    long_sums: bool = False

    def workspace(self, vector_count: int, terms: int) -> int:
        return (terms + 2 * (vector_count + self.vectors)) * WORD

    def emit(self, k: Builder, arguments: Arguments) -> None:
        record, output, source = PlanarRecord(k, arguments.record), arguments.output, arguments.source
        epilogue = Epilogue(k, arguments, self.formula, integer=False)
        terms, offsets = record.chunk_count * record.depth, arguments.workspace
        partial = record.partial_chunks * record.depth
        with k.loop(0, terms) as term:
            # The terms of the partial chunks come first. Each part goes through the planes in turn.
            first, rank, chunks = (
                k.select(term < partial, *pair)
                for pair in (
                    (k.integer(0), record.partial_chunks),
                    (term, term - partial),
                    (record.partial_chunks, record.chunk_count - record.partial_chunks),
                )
            )
            start = Chunk.at(k, record.chunks, first + rank % chunks).start
            plane = rank // chunks * source.stride[C]
            k.write(offsets + term * WORD, sum((start[a] * source.stride[a] for a in SPATIAL), plane))
        pairs = offsets + terms * WORD
        size = self._list_vectors(k, record, arguments, pairs)
        step_bytes = self.channels * self.phases * FLOAT
        with k.when(size > 0), k.repeat(output.lo[C], output.hi[C], self.channels) as channel:
            weights = record.weights + channel // self.channels * (terms + 1) * step_bytes
            group_start = channel // record.columns * record.depth * source.stride[C]
            with k.repeat(0, size, self.vectors * 2 * WORD) as at:
                sources = [
                    k.load_pointer(pairs + at + 2 * v * WORD) + group_start for v in range(self.vectors)
                ]
                biases = [k.broadcast(weights + row * FLOAT) for row in range(self.channels * self.phases)]
                state: Carry = [*(bias for bias in biases for _ in sources), weights + step_bytes]
                long_sums = LongSums(k, len(state) - 1, self.long_sums)
                parts = [(k.integer(0), partial, self.phases - self.lacking), (partial, terms, self.phases)]
                for first, stop, phases in parts if self.lacking else [(k.integer(0), terms, self.phases)]:
                    with (
                        long_sums.blocks(first * WORD, stop * WORD, WORD, state) as block,
                        k.loop(*block, WORD, state) as term,
                    ):
                        offset = k.load_int(offsets + term)
                        self._add(k, state, [source.load(address + offset) for address in sources], phases)
                        state[-1] += step_bytes
                long_sums.finish(state)
                self._store(k, epilogue, state[:-1], pairs + at + WORD, channel, output.stride[C])

    def _add(self, k: Builder, state: Carry, inputs: list[Float], phases: int) -> None:
        """One term, for so many of the first phases."""
        for row, weight in enumerate(k.broadcasts(state[-1], self.channels * self.phases)):
            if row % self.phases < phases:
                for index, value in enumerate(inputs, row * self.vectors):
                    state[index] = state[index].plus_product(value, weight)

    def _store(
        self, k: Builder, epilogue: Epilogue, sums: Carry, targets: Pointer, channel: Int, plane: Int
    ) -> None:
        size = self.phases * self.vectors
        runs = [
            transpose_flat(sums[c * size + v : (c + 1) * size : self.vectors], self.phases, k.lanes)
            for v in range(self.vectors)
            for c in range(self.channels)
        ]
        # An interleaving store needs its sums in neighbouring registers, and LLVM spills to get that.
        runs = [[k.opaque(vector) for vector in run] for run in runs]

        def addresses(run: Int | int) -> list[Pointer]:
            return [
                k.load_pointer(targets + run // self.channels * (2 * WORD))
                + plane * (channel + run % self.channels)
            ]

        epilogue.store(runs, self.phases * k.lanes, k.integer(0), addresses)

    def _list_vectors(self, k: Builder, record: PlanarRecord, arguments: Arguments, pairs: Pointer) -> Int:
        """Lists each vector's source and target, repeating the last to fill a tile. Returns the bytes."""
        output, source = arguments.output, arguments.source
        first, stop = record.grid_range(output, X)
        size = [k.integer(0)]
        with (
            k.repeat(output.lo[N], output.hi[N], 1, size) as n,
            k.loop(*record.grid_range(output, Z), 1, size) as z,
            k.loop(*record.grid_range(output, Y), 1, size) as y,
        ):
            position = {Z: z, Y: y}
            reading = source.address_at({N: n, **{a: g * record.in_step[a] for a, g in position.items()}})
            writing = output.address_at({N: n, **{a: record.output_index(a, g) for a, g in position.items()}})
            with k.repeat(first, stop, k.lanes, size) as nominal:
                x = nominal.at_most(stop - k.lanes)
                k.write(pairs + size[0], reading + x * source.item)
                k.write(pairs + size[0] + WORD, writing + x * (self.phases * output.item))
                size[0] += 2 * WORD
        with k.when(size[0] > 0), k.repeat(size[0], size[0] + self.vectors * 2 * WORD, WORD) as at:
            k.write(pairs + at, k.load_pointer(pairs + (at - 2 * WORD)))
        return size[0]
