"""Winograd's inner product as a convolution method: the balancing of its weights, and its cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from upfold.backends.axes import Box, pixels
from upfold.backends.cpu.codegen.records import Packed, aligned_copy
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.direct import Direct
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.paired import HEAD, PairedDirect, PairedRecord, size_bits
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.lowering.basic import Finish
from upfold.backends.cpu.lowering.direct import DirectMethod
from upfold.backends.cpu.lowering.problem import Problem
from upfold.backends.cpu.lowering.tiles import MANY_ROWS
from upfold.support.integers import ceil_div
from upfold.support.types import Array

_FEWEST_TERMS = 24
_MOST_SENSITIVITY = 4  # its sums err by up to 1e-6, which an activation may magnify so much
# Triples in a block. From 48 to 256 they ran alike on Zen 5; without blocks, long sums lost a fifth.
_BLOCK = 96


@dataclass(frozen=True)
class PairedMethod(DirectMethod):
    @property
    def name(self) -> str:
        return "inner product"

    @property
    def exact(self) -> bool:
        return False

    @property
    def _batch(self) -> int:
        """As many rows as leave most of the second cache to the weights and the output."""
        rows = self.problem.target.l2_bytes // 3 // (self.problem.longest_sum * FLOAT)
        return min(max(rows // self.tile.rows, 4), 64) * self.tile.rows

    def _record(self, words: Array, biases: Array, **fields: Any) -> Packed:
        terms, triples, tile = len(words), ceil_div(len(words), 3), self.tile
        balanced, factors, scales = _balanced(words)
        # In the weights' own order, so that only the packing transposes them.
        steps = np.zeros_like(balanced, shape=(HEAD - 1 + 3 * triples, words.shape[1]))
        parts = [steps[HEAD - 1 + index :: 3] for index in range(3)]
        for index, part in enumerate(parts):
            part[: terms - index * triples] = balanced[index * triples :][:triples]
        steps[: HEAD - 1] = scales, np.einsum("tc,tc->c", balanced[:triples], balanced[triples : 2 * triples])
        panels = tile.pack(steps, biases)
        return PairedRecord.pack(
            **fields,
            weights=panels,
            panel_bytes=panels[0].nbytes,
            batch=self._batch,
            factors=aligned_copy(np.pad(factors, (0, tile.lanes)), np.float32),
            triples=triples,
            block=ceil_div(triples, ceil_div(triples, _BLOCK) * tile.lanes) * tile.lanes,
        )

    def _kernel(self, finish: Finish, prefetches: bool) -> tuple[Direct, int]:
        kernel = PairedDirect(self.tile, finish.formula)
        return kernel, kernel.rows_bytes(self.problem.longest_sum, self._batch)

    def _tile_cycles(self, words: int, runs: float) -> tuple[float, float]:
        tile = self.tile
        # As measured on Zen 5. Plain products would take 1.5 cycles for each vector of sums.
        triple = tile.sum_count + 0.45 * tile.vectors + 0.12 * tile.rows
        multiplying = ceil_div(words, 3) * triple + 2 * tile.sum_count + 30
        return multiplying, tile.rows * (3 * self.problem.target.vectors(words) + 4 * runs + 30)


def _balanced(weights: Array) -> tuple[Array, Array, Array]:
    """The weights over a factor for each row and a scale for each column, and those. All are exact.

    With rows of one size, an input times its factor is as large as its products. So the errors, which follow
    the largest of those, stay in proportion to the layer on absolute values.
    """
    squares = np.einsum("tc,tc->t", weights, weights, dtype=np.float64) / weights.shape[1]
    factors = np.ldexp(np.float32(squares > 0), np.frexp(np.sqrt(squares))[1].clip(-125) - 1)
    # Inputs after a ReLU all have one sign, and their pairs' products would add up.
    factors *= np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(weights))
    balanced = weights * _reciprocals(factors)[:, None]
    sizes = np.abs(balanced)
    bits: Any = size_bits(sizes.max(axis=0).view(np.int32), sizes.sum(axis=0).view(np.int32))
    balanced *= _reciprocals(scales := bits.view(np.float32))
    return balanced, factors, scales


def _reciprocals(values: Array) -> Array:
    return np.divide(1, values, np.zeros_like(values), where=values != 0)


def propose_paired(problem: Problem, size: Box) -> Iterator[PairedMethod]:
    target, numbers, lanes = problem.target, problem.numbers, problem.target.lanes
    shortest = problem.depth * prod(min(taps.count for taps in axis) for axis in problem.axes)
    lacks_taps = any(axis[0].lacking for axis in problem.axes)
    may_round = numbers.mixes and numbers.sensitivity <= _MOST_SENSITIVITY
    if not (target.spare_adders and may_round and shortest >= _FEWEST_TERMS) or lacks_taps:
        return
    rows = min(ceil_div(pixels(size), prod(problem.out_steps)), MANY_ROWS)
    # Beside the sums: two steps of weights, a pair of inputs, and the two factors.
    for vectors in range(2, min(target.vectors(problem.columns), 4) + 1):
        if (most := min((target.isa.registers - 2 * vectors - 4) // vectors, 8)) >= 4:
            height = min(range(most, 3, -1), key=lambda height: ceil_div(rows, height) * (height + 0.5))
            columns = min(vectors * lanes, problem.columns)
            yield PairedMethod(problem, DotTile(height, columns, 1, target.isa, Arithmetic.FLOATS))
