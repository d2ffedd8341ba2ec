"""The register tile of every matrix product: a few rows of inputs against a panel of packed weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from upfold.backends.cpu.codegen.builder import CACHE_LINE, FLOAT, Builder, Carry
from upfold.backends.cpu.codegen.records import aligned_empty
from upfold.backends.cpu.codegen.values import Float, Int, Pointer
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.shuffles import add_neighbours, gather
from upfold.ops.base import Array


@dataclass(frozen=True)
class DotTile:
    """`rows` x `columns` sums.

    Each column takes `fold` lanes, one for each of `fold` neighbouring words, which are added at the end.
    That keeps vectors full when there are few columns. `fold` must divide the depth.
    """

    rows: int
    columns: int
    fold: int
    lanes: int
    arithmetic: Arithmetic

    def __str__(self) -> str:
        kind = f" of {self.arithmetic.input_dtype}" if self.arithmetic.integer else ""
        return f"{self.rows}x{self.columns}{kind}" + (f" folded by {self.fold}" if self.fold > 1 else "")

    @property
    def vectors(self) -> int:
        return -(-self.columns * self.fold // self.lanes)

    @property
    def step_bytes(self) -> int:
        """The size of the weights for `fold` words."""
        return self.vectors * self.lanes * FLOAT

    def block_starts(self, columns: int) -> list[int]:
        """Each panel's first column. The last overlaps the one before, so that all are equally wide."""
        return [min(start, columns - self.columns) for start in range(0, columns, self.columns)]

    def pack(self, matrices: Array) -> Array:
        """(..., word, columns) as (..., panel, step, lane)."""
        *batch, depth, columns = matrices.shape
        starts, steps = self.block_starts(columns), depth // self.fold
        shape = (*batch, len(starts), steps, self.vectors * self.lanes // self.fold, self.fold)
        packed = aligned_empty(int(np.prod(shape)), matrices.dtype).reshape(shape)
        packed[..., self.columns :, :] = 0
        for panel, start in enumerate(starts):
            block = matrices[..., start : start + self.columns].reshape(
                *batch, steps, self.fold, self.columns
            )
            packed[..., panel, :, : self.columns, :] = block.swapaxes(-1, -2)
        return packed

    def load_step(self, k: Builder, weights: Pointer) -> list[Float]:
        return [k.load(weights + i * self.lanes * FLOAT) for i in range(self.vectors)]

    def share_ahead(self, tile_number: Int, next_panel: Int) -> Int:
        """The `ahead` by which tiles take turns at fetching the panel that lies `next_panel` bytes on."""
        return next_panel + tile_number.at_most((self.step_bytes - 1) // CACHE_LINE) * CACHE_LINE

    def accumulate(
        self,
        k: Builder,
        sums: list[Float],
        rows: Sequence[Pointer],
        span: tuple[Int, Int],
        weights: Pointer,
        ahead: Int | None = None,
    ) -> None:
        """Adds the products over the bytes `span` of each row.

        `sums` holds `vectors` vectors for each row. Each step fetches `ahead` bytes past its weights.
        """
        state: Carry = [*sums, weights]
        with k.repeat(*span, self.fold * FLOAT, state) as offset:
            panel = self.load_step(k, state[-1])
            for r, row in enumerate(rows):
                inputs = k.broadcast(row + offset, self.fold)
                for v, weight in enumerate(panel, r * self.vectors):
                    state[v] = self.arithmetic.multiply_add(k, state[v], inputs, weight)
            if ahead is not None:
                k.prefetch(state[-1] + ahead, level=2)
            state[-1] += self.step_bytes
        sums[:] = state[:-1]

    def finish(self, sums: list[Float]) -> list[list[Float]]:
        """For each row, its columns in order."""
        rows, pitch = len(sums) // self.vectors, self.vectors * self.lanes // self.fold
        for _ in range(self.fold.bit_length() - 1):
            sums = add_neighbours(sums, self.arithmetic.add)
        return [
            [
                gather(sums, range(row * pitch + start, row * pitch + min(start + self.lanes, self.columns)))
                for start in range(0, self.columns, self.lanes)
            ]
            for row in range(rows)
        ]
