"""Depthwise convolution: channels in the lanes, and a tile of pixels that shares its inputs and weights."""

from dataclasses import dataclass
from itertools import product
from math import prod

from upfold.backends.cpu.codegen.builder import FLOAT, Builder, Carry
from upfold.backends.cpu.codegen.records import Address
from upfold.backends.cpu.codegen.values import Float, Int, Pointer
from upfold.backends.cpu.kernels.correlation import Correlation
from upfold.backends.cpu.kernels.epilogue import Epilogue
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.kernel import Arguments, C, Kernel, channel_vectors
from upfold.backends.cpu.kernels.lattice import Lattice, Tile, tiles


class DepthwiseRecord(Correlation):
    weights = Address()  # for each vector of channels: its biases, then each chunk's taps
    zeros = Address()


@dataclass(frozen=True)
class Depthwise(Kernel):
    lattice: Lattice
    width: int  # channels at a time: a vector, or all of them if that is fewer
    formula: Formula

    def workspace(self, channels: int, chunks: int) -> int:
        return self.lattice.table_bytes(chunks, len(self.formula.broadcast)) + channels * FLOAT

    def emit(self, k: Builder, arguments: Arguments) -> None:
        record, output, lattice = DepthwiseRecord(k, arguments.record), arguments.output, self.lattice
        epilogue = Epilogue(k, arguments, self.formula, watch=False)
        vector_bytes = k.lanes * FLOAT
        chunk_weights = lattice.taps[0] * lattice.taps[1] * vector_bytes
        chunks_end = record.chunk_count * lattice.chunk_bytes
        dump = arguments.workspace + (chunks_end + lattice.table_bytes(0, len(epilogue.views)))
        first_weights = record.weights + output.lo[C] // self.width * (
            record.chunk_count * chunk_weights + vector_bytes
        )
        reading, writing = (arguments.source, record.zeros), (epilogue.views, dump)
        with tiles(k, lattice, record, output, arguments.workspace, reading, writing) as tile:
            weights: Carry = [first_weights]
            with channel_vectors(k, output.lo[C], output.hi[C], self.width, weights) as offset:
                pixels = lattice.outputs[0] * lattice.outputs[1]
                state: Carry = [*[k.load(weights[0])] * pixels, weights[0] + vector_bytes]
                with k.loop(0, chunks_end, lattice.chunk_bytes, state) as chunk:
                    self._add_chunk(k, state, tile, tile.first_chunk + chunk, offset, state[-1])
                    state[-1] += chunk_weights
                weights[0] = state.pop()
                epilogue.store([[total] for total in state], self.width, offset, tile.outputs)

    def _add_chunk(
        self, k: Builder, sums: list[Float], tile: Tile, chunk: Pointer, offset: Int, weights: Pointer
    ) -> None:
        """Loads each input and each weight once. Every pixel adds its taps in the same order."""
        lattice = self.lattice
        products = [
            (
                (row * lattice.advance[0] + dy, column * lattice.advance[1] + dx),
                dy * lattice.taps[1] + dx,
                row * lattice.outputs[1] + column,
            )
            for row, column, dy, dx in product(*map(range, (*lattice.outputs, *lattice.taps)))
        ]
        # Go input by input if the weights fit in the registers, and otherwise weight by weight.
        weights_fit = prod(lattice.outputs) + prod(lattice.taps) < k.isa.registers
        inputs: dict[tuple[int, int], Float] = {}
        taps: dict[int, Float] = {}
        for place, tap, pixel in sorted(products, key=None if weights_fit else lambda p: p[1:]):
            if place not in inputs or tap not in taps:
                k.keep_order()
            if place not in inputs:
                inputs[place] = k.load(tile.input(chunk, *place) + offset, self.width)
            if tap not in taps:
                taps[tap] = k.load(weights + tap * k.lanes * FLOAT)
            sums[pixel] = sums[pixel].plus_product(inputs[place], taps[tap])
